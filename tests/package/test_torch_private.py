"""Torch's private names: where they may stand, that they exist, and that their fallbacks work."""

import ast
import re
from pathlib import Path

import torch

import hybrid_ep
from hybrid_ep._core import torch_private

from ..programs import run_python

PRIVATE = re.compile(r"\b(?:torch|dist)(?:\.\w+)*\._(?!_)\w+")

WITHOUT_THEM = """
import operator, torch

real = operator.attrgetter

def gone(path):
    return real(path + "_renamed")

operator.attrgetter = gone
import hybrid_ep
operator.attrgetter = real
assert len(hybrid_ep._core.torch_private.MISSING) >= 9

device = "cuda" if torch.cuda.is_available() else "cpu"
buffer = hybrid_ep.Buffer(None, hidden_size=8, num_experts=2, top_k=2, max_tokens=3)
plan = buffer.plan(torch.tensor([[0, 1]] * 3, device=device))
x = torch.ones(3, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan).sum().backward()
assert (x.grad == 2).all()
"""

MANY_CALLS = """
import sys, torch, hybrid_ep

buffer = hybrid_ep.Buffer(None, hidden_size=8, num_experts=2, top_k=2, max_tokens=3, device="cpu")
x = torch.ones(3, 8, requires_grad=True, dtype=torch.bfloat16)

def count_after(steps):
    for _ in range(steps):
        plan = buffer.plan(torch.tensor([[0, 1]] * 3))
        hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan).sum().backward()
    return [sys.getrefcount(each) for each in (None, True, False)]

for before, after in zip(count_after(10), count_after(200)):
    assert before - after < 100, (before, after)
"""


def test_they_stand_in_one_file():
    sources = Path(hybrid_ep.__file__).parent.rglob("*.py")
    users = {
        path.name
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom)
        and PRIVATE.search(ast.unparse(node).replace(" import ", "."))
    }
    assert users == {"torch_private.py"}


def test_this_torch_has_every_one():
    missing = torch_private.MISSING
    if not torch.backends.cuda.is_built():
        missing = [name for name in missing if not name.startswith("_C._cuda_")]
    assert missing == []


def test_a_buffer_works_on_the_fallbacks():
    run_python("-c", WITHOUT_THEM)


def test_calls_drop_no_reference_that_they_do_not_own():
    """Some of torch 2.6's functions return one. Up to Python 3.11, None can so be freed."""
    run_python("-c", MANY_CALLS)
