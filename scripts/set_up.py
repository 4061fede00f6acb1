"""Makes a virtual environment with this checkout installed, reusing this Python's torch."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH_IF_MISSING = "torch==2.13.0"
BUILD_TOOLS = ("setuptools>=70.1", "pybind11>=2.12")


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
    def pip(*arguments: str) -> None:
        if subprocess.call([python, "-m", "pip", "install", "--quiet", *arguments]):
            sys.exit(f"Set-up failed in: pip install {' '.join(arguments)}")

    missing = [] if importlib.util.find_spec("torch") else [TORCH_IF_MISSING]
    print(f"Installing {missing[0]}." if missing else "Using the torch already here.", flush=True)
    pip(*BUILD_TOOLS, *missing)
    print("Installing hybrid-ep and megatron-core. A CUDA build takes a minute or two.", flush=True)
    pip("--no-build-isolation", "--editable", f"{ROOT}[megatron,test]")
    subprocess.check_call([python, "-m", "hybrid_ep", "--version"])


def requirements(extra: str) -> list[str]:
    """Of an extra of the installed package; pip would rebuild the extension to find them out."""
    listed = (line.partition(";") for line in importlib.metadata.requires("hybrid-ep") or [])
    return [name.replace(" ", "") for name, _, marker in listed if f'extra == "{extra}"' in marker]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--venv", type=Path, help="the environment's folder")
    action.add_argument("--requirements", metavar="EXTRA", help="only print what an extra needs")
    options = parser.parse_args()
    if options.venv:
        install(create(options.venv))
    else:
        print(*requirements(options.requirements))


if __name__ == "__main__":
    main()
