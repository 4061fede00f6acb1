"""The adapters use only hybrid-ep's public interface, so that any framework could write its own."""

import ast
import importlib.util
from pathlib import Path

import pytest

import hybrid_ep

ROOT = Path(hybrid_ep.__file__).parents[1]
ADAPTERS = ("hybrid_ep.compat", "hybrid_ep.transformers", "megatron_integration")
# Private attributes that are not the core's: those of other libraries, and the dispatcher's own.
ALLOWED = {"_get_process_group_store", "_option_string_actions", "_replace"}
ALLOWED |= {"_forward_pre_hooks", "_comm_manager", "_balance"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_core_private(dotted):
    package, *names = dotted.split(".")
    if package != "hybrid_ep" or not names or f"hybrid_ep.{names[0]}" in ADAPTERS:
        return False
    return names[0] not in hybrid_ep.__all__ or any(map(is_private, names))


def private_uses(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from filter(is_core_private, (alias.name for alias in node.names))
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from filter(is_core_private, (f"{module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Attribute):
            if is_private(node.attr) and ast.unparse(node.value) != "self":
                yield from [ast.unparse(node)] * (node.attr not in ALLOWED)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "_module")):
            texts = [str(given.value) for given in node.args if isinstance(given, ast.Constant)]
            yield from (text for text in texts if is_private(text) or is_core_private(text))


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_uses_nothing_private_of_the_core(adapter):
    paths = sorted(ROOT.joinpath(*adapter.split(".")).rglob("*.py"))
    found = [
        f"{path.name}: {use}"
        for path in paths
        for use in private_uses(path.read_text(), ".".join(path.relative_to(ROOT).parent.parts))
    ]
    assert paths and not found


@pytest.mark.parametrize(
    "source",
    [
        "import hybrid_ep._core.config",
        "from hybrid_ep._core.layout import round_up",
        "from .._buffer import Buffer",
        "from .. import _arguments",
        "hybrid_ep._C",
        "plan._unpacked()",
        "self._buffer._exchange.config",
        "getattr(buffer, '_exchange')",
        "importlib.import_module('hybrid_ep._core')",
    ],
)
def test_each_way_in_is_noticed(source):
    assert list(private_uses(source, "hybrid_ep.compat"))
