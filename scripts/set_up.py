"""Makes a virtual environment with this checkout installed, reusing this Python's torch."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH_IF_MISSING = "torch==2.13.0"
BUILD_TOOLS = ("setuptools>=70.1", "pybind11>=2.12", "ninja")


def create(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if Path(sys.prefix).resolve() == folder.resolve():
        return python
    venv.create(folder, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    # --system-site-packages would miss them if this Python is itself in a virtual environment.
    inherited = [
        *site.getsitepackages(),
        *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE),
    ]
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    lines = [f"import site; site.addsitedir({path!r})\n" for path in inherited]
    (folder / "lib" / version / "site-packages" / "inherited.pth").write_text("".join(lines))
    return python


def install(python: Path) -> None:
    cpu_only = os.environ | {"HYBRID_EP_CPU_ONLY": "1"}  # `build` sees to the extension

    def pip(*arguments: str) -> None:
        if subprocess.call([python, "-m", "pip", "install", "--quiet", *arguments], env=cpu_only):
            sys.exit(f"Set-up failed in: pip install {' '.join(arguments)}")

    missing = [] if importlib.util.find_spec("torch") else [TORCH_IF_MISSING]
    print(f"Installing {missing[0]}." if missing else "Using the torch already here.", flush=True)
    pip(*BUILD_TOOLS, *missing)
    print("Installing hybrid-ep and megatron-core.", flush=True)
    pip("--no-build-isolation", "--editable", f"{ROOT}[megatron,test]")


def build() -> None:
    """Brings the CUDA extension up to date, if there is a GPU or architectures are named."""
    import torch

    architectures = os.environ.get("HYBRID_EP_CUDA_ARCHS")
    if not (architectures or torch.cuda.is_available()):
        print("Torch finds no GPU, so the CUDA extension is not compiled.")
        return
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    environment = os.environ | {"HYBRID_EP_CUDA_ARCHS": architectures or "native"}
    sys.exit(subprocess.call(command, cwd=ROOT, env=environment))


def requirements(extra: str) -> list[str]:
    """Of an extra of the installed package; pip would rebuild the extension to find them out."""
    listed = (line.partition(";") for line in importlib.metadata.requires("hybrid-ep") or [])
    return [name.replace(" ", "") for name, _, marker in listed if f'extra == "{extra}"' in marker]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--venv", type=Path, help="the environment's folder")
    action.add_argument("--build", action="store_true", help="only update the CUDA extension")
    action.add_argument("--requirements", metavar="EXTRA", help="only print what an extra needs")
    options = parser.parse_args()
    if options.venv:
        install(create(options.venv))
    elif options.build:
        build()
    else:
        print(*requirements(options.requirements))


if __name__ == "__main__":
    main()
