"""The README's and the manual's examples run as printed, and its links and chart are right."""

import re

import pytest

from ..programs import ROOT, run_python, run_ranks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# What the manual's fragments take as given.
GIVEN = """
import functools, pytest, torch, hybrid_ep
from torch.utils.checkpoint import *
group, rank, num_tokens = None, 0, 6
weights = torch.eye(8, dtype=torch.bfloat16).repeat(4, 1, 1)
buffer = hybrid_ep.Buffer(None, hidden_size=8, num_experts=4, top_k=2, max_tokens=6, device="cpu")
x, hidden, residual = torch.randn(3, 6, 8, dtype=torch.bfloat16)
probs, ids = torch.rand(6, 4).topk(2)
def layer(x):
    plan = buffer.plan(ids, capacity=12)
    return hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
"""
# For each page with examples, what must hold after them.
AFTERWARDS = {
    "balance.md": "torch.testing.assert_close(y, (x * probs.sum(1, keepdim=True)).bfloat16())",
    "deepep.md": "assert deep_ep.Buffer.__module__.startswith('hybrid_ep.compat')",
    "interface.md": "assert rows.equal((hidden + residual)[ids.ravel().argsort(stable=True) // 2])",
    "faults.md": """with pytest.raises(hybrid_ep.HybridEPError, match="was aborted"):
    layer(hidden)""",
    "running.md": "assert report.slowest_rank is None and torch.equal(layer(hidden), 2 * hidden)",
    "static.md": "assert plan.num_rows == 4 * 256 and torch.equal(y, 2 * x)",
}
# Their examples have tests of their own.
APART = ("concepts.md", "megatron.md")


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.ranks(backends=["cpu", "cuda-tma"])
def test_the_readmes_example(backend, tmp_path):
    (example,) = examples(ROOT / "README.md")
    check = f"""
assert y.device.type == {backend.split("-")[0]!r}
right = x.tanh().float() * probs.sum(1, keepdim=True)
torch.testing.assert_close(y, right.bfloat16())
assert x.grad.isfinite().all() and x.grad.any()
"""
    (program := tmp_path / "example.py").write_text(example + check)
    run_ranks(2, program, **({"CUDA_VISIBLE_DEVICES": ""} if backend == "cpu" else {}))


def test_the_worked_example(tmp_path):
    (example,) = examples(ROOT / "docs/concepts.md")
    (program := tmp_path / "example.py").write_text(example + "print(y.flatten().tolist())")
    output = run_ranks(2, program).stdout
    assert "[101.0, 2200.0]" in output and "[33.0, 4004.0]" in output


@pytest.mark.slow
def test_the_manuals_examples():
    pages = [page for page in PAGES[1:] if examples(page) and page.name not in APART]
    assert {page.name for page in pages} == AFTERWARDS.keys()
    parts = [part for page in pages for part in (GIVEN, *examples(page), AFTERWARDS[page.name])]
    run_python(
        "-c",
        "\n".join(parts),
        CUDA_VISIBLE_DEVICES="",
    )


@pytest.mark.megatron
@pytest.mark.slow
def test_the_megatron_pages_example():
    (example,) = examples(ROOT / "docs/megatron.md")
    given = "from megatron.core.transformer import TransformerConfig\n"
    sizes = "num_layers=1, hidden_size=8, num_attention_heads=1, num_moe_experts=2"
    check = "assert config.moe_flex_dispatcher_backend == 'hybridep'"
    run_python("-c", given + example.replace("...", sizes) + check)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_chart_and_the_tables_come_from_the_stored_results(tmp_path):
    pytest.importorskip("matplotlib")
    page, stored_page = tmp_path / "page.md", (ROOT / "docs/performance.md").read_text()
    page.write_text(re.sub(r"(?s)(<!-- table: \w+ -->\n).*?(<!-- end)", r"\1\2", stored_page))
    assert page.read_text() != stored_page
    run_python("scripts/chart.py", "docs/h100.json", tmp_path / "chart.svg", "--page", page)
    new, stored = (
        re.findall(r">([^<]+)</text>", path.read_text())
        for path in (tmp_path / "chart.svg", ROOT / "docs/h100.svg")
    )
    assert new == stored and page.read_text() == stored_page
    first_panel = new[: new.index("8 ranks on one GPU under MPS, so no NVLink")]
    assert first_panel[:2] == ["hybrid-ep", "NVIDIA's Hybrid-EP"] and len(first_panel) == 4
