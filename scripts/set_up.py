"""Makes a virtual environment with this checkout installed, by default on this Python's torch."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import re
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH_IF_MISSING = "torch==2.13.0"
MEGATRON_IF_MISSING = "megatron-core<0.22"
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


def pip(python: Path, *arguments: str) -> None:
    cpu_only = os.environ | {"HYBRID_EP_CPU_ONLY": "1"}  # `build` sees to the extension
    if subprocess.call([python, "-m", "pip", "install", "--quiet", *arguments], env=cpu_only):
        sys.exit(f"Set-up failed in: pip install {' '.join(arguments)}")


def install(python: Path) -> None:
    missing = [] if importlib.util.find_spec("torch") else [TORCH_IF_MISSING]
    print(f"Installing {missing[0]}." if missing else "Using the torch already here.", flush=True)
    pip(python, *BUILD_TOOLS, *missing)
    print("Installing hybrid-ep and megatron-core.", flush=True)
    missing = [] if importlib.util.find_spec("megatron") else [MEGATRON_IF_MISSING]
    pip(python, "--no-build-isolation", "--editable", f"{ROOT}[megatron,test]", *missing)


def create_with_own_torch(folder: Path, end: str) -> None:
    """With the oldest or the newest torch that we accept, and none of this Python's packages."""
    oldest = re.findall(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[0]
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, symlinks=True, with_pip=True)
    print(f"Installing the {end} torch in {folder}.", flush=True)
    pip(python, "--upgrade", *BUILD_TOOLS, f"torch=={oldest}" if end == "oldest" else "torch")
    pip(python, "--no-build-isolation", "--editable", f"{ROOT}[test]")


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
    parser.add_argument("--torch", choices=("oldest", "newest"), help="give --venv its own torch")
    options = parser.parse_args()
    if options.torch and not options.venv:
        parser.error("--torch needs --venv")
    if options.torch:
        create_with_own_torch(options.venv, options.torch)
    elif options.venv:
        install(create(options.venv))
    elif options.build:
        build()
    else:
        print(*requirements(options.requirements))


if __name__ == "__main__":
    main()
