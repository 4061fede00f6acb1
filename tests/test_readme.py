"""The README's example runs as printed."""

import re

import pytest

from .programs import ROOT, run_python


@pytest.mark.ranks(backends=["cpu", "cuda-bulk"])
def test_the_example(backend):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    check = f"""
assert y.device.type == {backend.split("-")[0]!r}
right = x.tanh().float() * probs.sum(1, keepdim=True)
torch.testing.assert_close(y, right.bfloat16())
assert x.grad.isfinite().all() and x.grad.any()
"""
    run_python("-c", example + check, **({"CUDA_VISIBLE_DEVICES": ""} if backend == "cpu" else {}))
