"""The package installs in every usual way, and runs outside the checkout."""

import os
import re
import shutil
import sys

import pytest
import torch
from packaging.requirements import Requirement

from ..programs import ROOT, run_command, run_python

pytestmark = pytest.mark.packaging

NO_NVCC = {"CUDA_HOME": "/nonexistent"}
SHIPPED = ("csrc", "hybrid_ep", "megatron_integration")
EXAMPLE = """
import sys, torch, hybrid_ep, megatron_integration
assert hybrid_ep.__file__.startswith(sys.argv[1])
assert megatron_integration.__file__.startswith(sys.argv[1])
buffer = hybrid_ep.Buffer(None, hidden_size=4, num_experts=2, top_k=2, max_tokens=3, device="cpu")
plan = buffer.plan(torch.tensor([[0, 1]]))
rows, _ = hybrid_ep.dispatch(torch.ones(1, 4, dtype=torch.bfloat16), plan)
assert hybrid_ep.combine(rows, plan).tolist() == [[2, 2, 2, 2]]
"""


@pytest.fixture
def source(tmp_path):
    """A clean copy of the checkout."""
    copy = tmp_path / "source"
    for folder in SHIPPED:
        shutil.copytree(
            ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so", "*.pyc")
        )
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def pip(*arguments, **options):
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--verbose")
    return run_python("-m", "pip", *arguments, *offline, **options)


def install_and_run(what, tmp_path, **environment):
    """Returns pip's output, and the installed files of the extension."""
    site = tmp_path / "site"
    result = pip("install", what, "--target", site, cwd=tmp_path, PYTHONPATH="", **environment)
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    run_python("-c", EXAMPLE, site, **outside)
    if torch.__version__ >= "2.9":  # which has the example's grouped GEMM
        trained = run_python(shutil.copy(ROOT / "examples/moe_layer.py", tmp_path), **outside)
        first, *_, last = map(float, re.findall(r"loss (\S+)", trained.stdout))
        assert last < first / 2
    assert "hybrid-ep 0." in run_python(site / "bin" / "hybrid-ep", "--version", **outside).stdout
    return result.stdout + result.stderr, list(site.glob("hybrid_ep/_C*.so"))


def broken_nvcc(tmp_path):
    nvcc = tmp_path / "cuda" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!{sys.executable}\nraise SystemExit('no such luck')\n")
    nvcc.chmod(0o755)
    return {"CUDA_HOME": str(nvcc.parents[1]), "HYBRID_EP_CUDA_ARCHS": "90"}


def test_the_megatron_extra_keeps_whichever_release_is_installed():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = map(Requirement, project["optional-dependencies"]["megatron"])
    (megatron,) = (need for need in needs if need.name == "megatron-core")
    for installed in ("0.16.0rc0", "0.17.1", "0.19.0+5be9626", "0.21.0", "0.22.0"):
        assert megatron.marker is None and megatron.specifier.contains(installed, prereleases=True)


@pytest.mark.slow
def test_from_a_git_url_without_nvcc(source, tmp_path):
    if not shutil.which("git"):
        pytest.skip("needs git")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=test"]):
        run_command("git", *command, cwd=source)
    output, extension = install_and_run(f"git+file://{source}", tmp_path, **NO_NVCC)
    assert "only the CPU back end is installed" in output
    assert not extension


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_has_the_extension(source, tmp_path):
    if not shutil.which("nvcc") or os.environ.get("CUDA_HOME") == NO_NVCC["CUDA_HOME"]:
        pytest.skip("needs nvcc")
    # An sdist made without nvcc must still hold the kernels.
    make_sdist = "from setuptools import build_meta; build_meta.build_sdist('..')"
    run_python("-c", make_sdist, cwd=source, **NO_NVCC)
    (sdist,) = tmp_path.glob("*.tar.gz")
    pip("wheel", sdist, cwd=tmp_path, HYBRID_EP_CUDA_ARCHS="80")
    (wheel,) = tmp_path.glob("*.whl")
    _, (extension,) = install_and_run(wheel, tmp_path, **NO_NVCC)
    run_python("-c", "import hybrid_ep._C", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    libraries = run_command("ldd", extension).stdout
    assert "libc.so" in libraries and "libcuda" not in libraries and "libtorch" not in libraries


@pytest.mark.slow
def test_cpu_only_never_runs_nvcc(source, tmp_path):
    switch = {"HYBRID_EP_CPU_ONLY": "1", **broken_nvcc(tmp_path)}
    output, extension = install_and_run(source, tmp_path, **switch)
    assert not extension and "there is no nvcc" not in output


def test_a_build_repeats_only_what_changed(source):
    if not shutil.which("nvcc") or os.environ.get("CUDA_HOME") == NO_NVCC["CUDA_HOME"]:
        pytest.skip("needs nvcc")
    shutil.rmtree(source / "csrc")
    (source / "csrc").mkdir()
    files = {"inner.h": "", "outer.h": '#include "inner.h"', "a.cpp": '#include "outer.h"'}
    for name, text in (files | {"b.cpp": ""}).items():
        (source / "csrc" / name).write_text(f"{text}\n")

    def compiled(flags=""):
        options = {"cwd": source, "HYBRID_EP_CUDA_ARCHS": "80", "NVCC_APPEND_FLAGS": flags}
        output = run_python("setup.py", "build_ext", "--inplace", **options).stdout
        return sorted(re.findall(r"nvcc csrc/(\S+)", output))

    assert compiled() == ["a.cpp", "b.cpp"]
    assert compiled() == []
    (source / "csrc/inner.h").write_text("int changed();\n")
    assert compiled() == ["a.cpp"]
    assert compiled("-DOTHER") == ["a.cpp", "b.cpp"]


@pytest.mark.slow
def test_a_failed_cuda_build_fails_the_install(source, tmp_path):
    broken = broken_nvcc(tmp_path)
    result = pip("install", source, "--target", tmp_path / "site", check=False, **broken)
    assert result.returncode and "the CUDA build failed" in result.stdout + result.stderr
    assert not (tmp_path / "site").exists()
