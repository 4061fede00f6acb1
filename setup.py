"""Builds the CUDA extension with nvcc, if there is one. Everything else is in pyproject.toml."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ARCHITECTURES = ("80", "90", "100")
NO_NVCC = (
    "hybrid-ep: there is no nvcc in CUDA_HOME or, if that is unset, on PATH or in /usr/local/cuda, "
    "so only the CPU back end is installed.\n"
)


def find_nvcc() -> str | None:
    """An explicit CUDA_HOME is the only place looked in."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=os.path.join(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def architecture_flags(nvcc: str) -> list[str]:
    """Machine code for each architecture, and PTX of the last for cards yet to come."""
    chosen = os.environ.get("HYBRID_EP_CUDA_ARCHS", "").replace(",", " ").split()
    if not chosen:
        known = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True).split()
        chosen = [arch for arch in ARCHITECTURES if f"compute_{arch}" in known]
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in chosen]
    return [*flags, f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}"]


def run(command: list[str]) -> None:
    print(*command, flush=True)
    if subprocess.call(command):
        raise CompileError(f"hybrid-ep: the CUDA build failed in: {' '.join(command)}")


class BuildWithNvcc(build_ext):
    """Links the static CUDA runtime, and neither libtorch nor libcuda."""

    def build_extension(self, extension: Extension) -> None:
        import pybind11

        assert NVCC
        common = [NVCC, "-O3", "-std=c++17", "-Icsrc"]
        common += ["-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra"]
        for folder in (pybind11.get_include(), sysconfig.get_path("include")):
            common += ["-isystem", folder]
        architectures = architecture_flags(NVCC)
        # A kernel with a stack can make a launch wait for the whole device, barrier included.
        device = [*architectures, "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage"]

        def compile_one(source: str) -> str:
            target = Path(self.build_temp, source).with_suffix(".o")
            target.parent.mkdir(parents=True, exist_ok=True)
            run(
                [*common, *(device if source.endswith(".cu") else []), "-c", source, f"-o={target}"]
            )
            return str(target)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_one, map(str, extension.sources)))
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        run([NVCC, "-shared", "--cudart=static", *architectures, *objects, f"-o={library}"])


def say_cpu_only() -> None:
    sys.stderr.write(NO_NVCC)
    # Without -v, pip hides the output of a build that succeeds.
    if not sys.stderr.isatty() and {"bdist_wheel", "editable_wheel"} & set(sys.argv):
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            terminal.write(f"\n{NO_NVCC}")


NVCC = find_nvcc()
SOURCES = sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".cpp", ".cu"))
if not NVCC:
    say_cpu_only()
setup(
    ext_modules=[Extension("hybrid_ep._C", SOURCES)] if NVCC else [],
    cmdclass={"build_ext": BuildWithNvcc},
)
