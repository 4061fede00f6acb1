"""Builds the CUDA extension with nvcc, if there is one. Everything else is in pyproject.toml."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ARCHITECTURES = (80, 90, 100)
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
NO_NVCC = (
    "hybrid-ep: there is no nvcc in CUDA_HOME or, if that is unset, on PATH or in /usr/local/cuda, "
    "so only the CPU back end is installed.\n"
)


def find_nvcc() -> str | None:
    """An explicit CUDA_HOME is the only place looked in."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=os.path.join(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def choose_architectures(nvcc: str) -> list[str]:
    chosen = os.environ.get("HYBRID_EP_CUDA_ARCHS", "").replace(",", " ").split()
    if chosen and chosen != ["native"]:
        return chosen
    listed = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True).split()
    known = [arch for arch in ARCHITECTURES if f"compute_{arch}" in listed]
    if chosen:  # for each GPU here, the latest architecture whose code it runs
        known = sorted({max([known[0], *(a for a in known if a <= gpu)]) for gpu in find_gpus()})
    return [str(arch) for arch in known]


def find_gpus() -> list[int]:
    """Their compute capabilities, such as 90."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        found = subprocess.check_output(query, text=True).split()
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(
            f"hybrid-ep: HYBRID_EP_CUDA_ARCHS=native found no GPU ({error}). Name the "
            "architectures instead, as in HYBRID_EP_CUDA_ARCHS=90."
        ) from error
    return [int(capability.replace(".", "")) for capability in found]


def describe_build(nvcc: str, architectures: list[str], sources: list[str], folder: Path) -> str:
    """A ninja file. Ninja repeats a step when its source, a header of it or its command changes."""
    import pybind11

    # Machine code for each architecture, and PTX of the last for GPUs yet to come.
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in architectures]
    targets += [f"-gencode=arch=compute_{architectures[-1]},code=compute_{architectures[-1]}"]
    # nvcc reads these itself. They stand in the command so that ninja sees them change.
    command = ["env", *(f"{name}={os.environ.get(name, '')}" for name in NVCC_VARIABLES), nvcc]
    common = ["-O3", "-std=c++17", "-Icsrc", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra"]
    if home := os.environ.get("HYBRID_EP_NCCL_HOME"):  # for transport="gin"
        if not Path(home, "include", "nccl_device.h").exists():
            raise CompileError(
                f"hybrid-ep: HYBRID_EP_NCCL_HOME is {home}, which has no include/nccl_device.h. "
                "Name the folder of NCCL 2.31 or later that holds include and lib."
            )
        common += ["-isystem", os.path.abspath(os.path.join(home, "include"))]
    flags = {
        ".cpp": ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")],
        # A kernel with a stack can make a launch wait for the whole device, barrier included.
        ".cu": [*targets, "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage"],
        # NCCL's puts have one, far below the kilobyte that CUDA keeps ready for each thread.
        "gin.cu": targets,
    }

    def quote(*words: str) -> str:
        return shlex.join(words).replace("$", "$$")

    lines = [f"builddir = {folder}"]
    for rule, special in flags.items():
        lines += [f"rule compile{rule}", "  depfile = $out.d", "  deps = gcc"]
        lines += [f"  command = {quote(*command, *common, *special)} -MD -MF $out.d -c $in -o $out"]
        lines += ["  description = nvcc $in"]
    lines += ["rule link", "  description = nvcc $out"]
    lines += [f"  command = {quote(*command, *targets)} -shared --cudart=static -ldl $in -o $out"]
    for path in map(Path, sources):
        rule = path.name if path.name in flags else path.suffix
        lines += [f"build {folder}/{path}.o: compile{rule} {path}"]
    lines += [f"build {folder}/_C.so: link {' '.join(f'{folder}/{name}.o' for name in sources)}"]
    return "\n".join(lines) + "\n"


class BuildWithNvcc(build_ext):
    """Links the static CUDA runtime, and neither libtorch nor libcuda."""

    def build_extension(self, extension: Extension) -> None:
        assert NVCC
        architectures = choose_architectures(NVCC)
        # Not `build_temp`, which pip discards after an editable install.
        folder = Path("build", "_".join(["sm", *architectures]))
        folder.mkdir(parents=True, exist_ok=True)
        recipe = folder / "build.ninja"
        recipe.write_text(describe_build(NVCC, architectures, SOURCES, folder))
        # The environment that holds ninja need not be activated.
        path = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        if not (ninja := shutil.which("ninja", path=path)):
            raise CompileError("hybrid-ep: the CUDA build needs ninja. Run: pip install ninja")
        if subprocess.call([ninja, "-f", recipe, f"-j{len(os.sched_getaffinity(0))}"]):
            raise CompileError(
                "hybrid-ep: the CUDA build failed; the compiler's output is above. To install "
                "only the CPU back end, set HYBRID_EP_CPU_ONLY=1."
            )
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "_C.so", library)


def say_cpu_only() -> None:
    sys.stderr.write(NO_NVCC)
    # Without -v, pip hides the output of a build that succeeds.
    if not sys.stderr.isatty() and {"bdist_wheel", "editable_wheel"} & set(sys.argv):
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            terminal.write(f"\n{NO_NVCC}")


CPU_ONLY = os.environ.get("HYBRID_EP_CPU_ONLY", "") not in ("", "0")
NVCC = None if CPU_ONLY else find_nvcc()
SOURCES = sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".cpp", ".cu"))
if not (NVCC or CPU_ONLY):
    say_cpu_only()
setup(
    ext_modules=[Extension("hybrid_ep._C", SOURCES)] if NVCC else [],
    cmdclass={"build_ext": BuildWithNvcc},
)
