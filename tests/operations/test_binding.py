"""What holds Python and the extension together. None of it needs a GPU."""

import ctypes
import inspect
import itertools
import re
from pathlib import Path

import pytest
import torch

import hybrid_ep
from hybrid_ep._core import config, counters, dtypes, layout, limits, payload, status, steps, tables
from hybrid_ep._cpu.layout import CHUNK_BYTES, SLICES, Header

extension = pytest.importorskip("hybrid_ep._C", reason="the extension is not built")
CSRC = Path(__file__).parents[2] / "csrc"


def test_python_mirrors_the_extension():
    assert extension.MAX_LOCAL_RANKS == limits.MAX_LOCAL_RANKS
    assert extension.MAX_NODES == limits.MAX_NODES
    assert extension.BLOCK_VALUES == layout.BLOCK_VALUES
    assert (extension.SLICES, extension.CHUNK_BYTES) == (SLICES, CHUNK_BYTES)
    assert extension.REPLICA_PIECE_BYTES == layout.REPLICA_PIECE_BYTES
    assert extension.MAX_LISTED_EXPERTS == limits.MAX_LISTED_EXPERTS
    assert extension.WINDOW_STRIDE == limits.WINDOW_STRIDE
    assert ctypes.sizeof(Header) <= extension.HEADER_BYTES == limits.HEADER_BYTES
    assert ctypes.sizeof(counters.Counters) == extension.COUNTERS_BYTES
    assert ctypes.sizeof(counters.History) == extension.HISTORY_BYTES
    assert ctypes.sizeof(status.Status) == extension.STATUS_BYTES


def test_every_field_that_the_extension_reads_exists():
    from hybrid_ep._cuda import tables as cuda_tables

    modules = (config, dtypes, layout, payload, steps, tables, cuda_tables)
    classes = {name: value for module in modules for name, value in vars(module).items()}
    records = re.findall(
        r"^RECORD\((\w+),(.*?);", (CSRC / "bindings/records.h").read_text(), re.M | re.S
    )
    assert len(records) > 10
    for name, fields in records:
        known = {*dir(classes[name]), *inspect.get_annotations(classes[name])}
        assert set(re.findall(r"FIELD\((\w+)\)", fields)) <= known, name


def test_the_recipes_are_numbered_alike():
    (names,) = re.findall(r"enum Recipe : int \{ (.*) \}", (CSRC / "kernels/movers.h").read_text())
    ours = [f"k{recipe.name.title().replace('_', '')}" for recipe in dtypes.Recipe]
    assert names.replace("NoRecipe", "None").split(", ") == ours
    assert list(dtypes.Recipe) == list(range(len(ours)))


def test_the_stub_names_each_parameter_as_the_extension_does():
    stub = Path(hybrid_ep.__file__).with_name("_C.pyi").read_text().partition("class Backend")[2]
    methods = re.findall(r"def (\w+)\((.*?)\) ->", stub, re.DOTALL)
    assert len(methods) > 15
    for name, declared in methods:
        bound = getattr(extension.Backend, name).__doc__.splitlines()[0].replace("self: ", "")
        assert re.findall(r"(\w+): ", declared) == re.findall(r"(\w+): ", bound), name


@pytest.mark.parametrize(("ranks", "nodes"), [(1, 1), (4, 1), (4, 2), (4, 4)])
@pytest.mark.parametrize(("spare", "least"), [(0, -1), (3, -1), (3, 0)])
def test_a_plans_tables_fit_the_memory_that_python_gives_them(ranks, nodes, spare, least):
    from hybrid_ep._cuda.tables import static_space, table_words

    gpu = torch.device("cuda", 0)
    group = config.Config(
        0, ranks, 64, 8, 3, 50, torch.bfloat16, gpu, spare_experts=spare, nodes=nodes
    )

    def place(sizes):
        offsets = extension.WindowLayout(group, sizes)
        return layout.Layout(sizes, offsets.nbytes, 0, range(0), offsets.table_words, 0, offsets)

    placed = layout.lay_out(group, 50, 3, place)
    for tokens, rows in itertools.product((0, 1, 50), (0, 7)):
        request = tables.Request(tokens, 3, 0, 1, rows, min_replica_rows=least)
        space = static_space(group, request, placed.sizes)
        memory = torch.empty(table_words(request, placed, space), dtype=torch.int32)
        assert extension.PlanTables(placed.offsets, request, memory, space).num_rows == rows
        with pytest.raises(ValueError, match="too short"):
            extension.PlanTables(placed.offsets, request, memory[1:], space)
    with pytest.raises(TypeError):
        extension.PlanTables(placed.offsets, space, memory, request)


@pytest.mark.ranks(2, "2x1", backends=["cuda-tma"])
def test_an_operation_is_one_call(me):
    buffer, calls = me.buffer(), []
    routing = torch.tensor([[0, 3]], device=me.device)
    x = torch.ones(1, 64, dtype=torch.bfloat16, device=me.device)

    native = buffer._exchange.backend.native

    class Recording:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(native, name)

    me.patch(buffer._exchange.backend, "native", Recording())
    plan = buffer.plan(routing, capacity=4)
    y = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
    launching = [name.removesuffix("_between") for name in calls if name != "is_capturing"]
    assert launching == ["plan", "dispatch", "combine"] and (y == 2).all()
