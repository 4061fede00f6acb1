"""`hybrid_ep.compat.install()`, and how the layer's other tests get at what it provides."""

import importlib.util
import inspect
import os
import sys
from types import ModuleType

import pytest
import torch

import hybrid_ep
import hybrid_ep.compat
from hybrid_ep.compat import _cache

from ..programs import run_python

MODULES = ("deep_ep", "deep_ep.hybrid_ep_buffer", "deep_ep.utils", "hybrid_ep_cpp")
ONE_MOVER = ["cpu", "cuda-tma"]  # the layer has no kernels of its own


def forget_modules(patch):
    """Until the patch is undone, which also removes what `install()` puts in their place."""
    patch.setattr(sys, "path", sys.path.copy())
    for name in (_cache.TIMEOUT, _cache.TRANSPORT):
        patch.setenv(name, "")
    for name in (*MODULES, "megatron.core.transformer.moe.fused_a2a"):
        patch.setitem(sys.modules, name, None)
        del sys.modules[name]


def import_deep_ep(me):
    """With this rank's nodes and mover. `me.built` lists the buffers behind it."""
    patch = me.cleanup.enter_context(pytest.MonkeyPatch.context())
    forget_modules(patch)
    if me.nodes > 1:
        patch.setenv("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", str(me.size // me.nodes))

    def build(group, **settings):
        buffer = hybrid_ep.Buffer(group, **{"timeout": 60} | settings)
        me.choose_mover(buffer._exchange.backend)
        me.built.append(buffer)
        return me.cleanup.enter_context(buffer)

    me.built = []
    patch.setattr(_cache, "Buffer", build)
    hybrid_ep.compat.install()
    return importlib.import_module("deep_ep")


def without_host_wait(me, step, warm_up=True):
    """Returns a function that repeats `step`: on the GPU by replaying a graph of it."""
    if warm_up:
        step()

    def static_only(buffer, routing, plan=hybrid_ep.Buffer.plan, **options):
        if options.get("capacity") is None and options.get("expert_capacity") is None:
            pytest.fail("the host waited")
        return plan(buffer, routing, **options)

    def refusing_exact_plans():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hybrid_ep.Buffer, "plan", static_only)
            return step()

    if me.device.type == "cpu":
        return refusing_exact_plans
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = refusing_exact_plans()
    return lambda: graph.replay() or results


def test_it_provides_what_callers_import_and_probe(monkeypatch):
    forget_modules(monkeypatch)
    assert importlib.util.find_spec("deep_ep") is None
    hybrid_ep.compat.install()
    import deep_ep
    import hybrid_ep_cpp
    from deep_ep.utils import EventHandle, EventOverlap

    hybrid_ep.compat.install()
    assert sys.modules["deep_ep"] is deep_ep and importlib.util.find_spec("deep_ep")
    assert (deep_ep.EventOverlap, deep_ep.utils.EventHandle) == (EventOverlap, EventHandle)
    assert deep_ep.topk_idx_t is torch.int64
    assert hasattr(hybrid_ep_cpp.HybridEpConfigInstance(), "topk")
    permuting = inspect.signature(deep_ep.HybridEPBuffer.dispatch_with_permute)
    assert "fuse_permute_dispatch" in permuting.parameters
    assert deep_ep.EPBuffer is deep_ep.ElasticBuffer and inspect.isclass(deep_ep.EPHandle)
    assert hybrid_ep.compat.__all__ == ["install"]


@pytest.mark.ranks(2, backends=["cpu"])
def test_what_torchtitan_reads_and_imports(me):
    buffer = import_deep_ep(me).HybridEPBuffer(me.group, 128, 3, 2)
    from deep_ep.hybrid_ep_buffer import indices_to_map

    assert vars(buffer.configurer.buffer_config) == {
        "hidden_dim": 128,
        "max_num_of_tokens_per_rank": 3,
        "num_of_experts_per_rank": 2,
        "num_of_ranks_per_node": 2,
        "num_of_nodes": 1,
    }
    ids = torch.tensor([[3, 0], [-1, 2], [4, -1]])
    weights = torch.tensor([[1, 2], [3, 4], [5, 6]], dtype=torch.bfloat16, requires_grad=True)
    routed, probs = indices_to_map(ids, weights, 3, 4)
    assert probs.dtype == torch.float32 and probs.requires_grad
    assert probs.tolist() == [[2, 0, 0, 1], [0, 0, 4, 0], [0] * 4]
    assert torch.equal(routed, probs != 0) and indices_to_map(ids, None, 3, 4)[1] is None
    rows, *_ = buffer.dispatch_with_permute(hidden=torch.ones(3, 64), routing_map=routed)
    assert len(rows) == (2, 4)[me.rank]


@pytest.mark.slow
def test_spawned_processes_have_it_too(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import multiprocessing
if __name__ == "__main__":
    import hybrid_ep
    hybrid_ep.compat.install(timeout=7)
from deep_ep.utils import EventOverlap
import deep_ep, hybrid_ep_cpp

def work():
    print(deep_ep.Buffer.__module__, hybrid_ep_cpp.HybridEpConfigInstance.topk)
    import hybrid_ep
    buffer = deep_ep.ElasticBuffer(None)
    print(hybrid_ep.buffers()[0]._exchange.config.timeout)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=work).start()
""")
    assert run_python(script).stdout.split() == ["hybrid_ep.compat._buffer", "0", "7.0"]


def test_importing_auto_installs_it(monkeypatch):
    forget_modules(monkeypatch)
    monkeypatch.delitem(sys.modules, "hybrid_ep.compat.auto", raising=False)
    importlib.import_module("hybrid_ep.compat.auto")
    assert sys.modules["deep_ep"].Buffer.__module__ == "hybrid_ep.compat._buffer"


@pytest.mark.ranks(2, backends=["cpu"])
def test_its_settings_reach_every_class_and_outlast_a_plain_call(me):
    deep_ep = import_deep_ep(me)
    deep_ep.ElasticBuffer(me.group, num_cpu_timeout_secs=70, num_gpu_timeout_secs=50)
    hybrid_ep.compat.install(timeout=45, transport="gin")
    hybrid_ep.compat.install()
    deep_ep.ElasticBuffer(me.group, num_cpu_timeout_secs=70)
    deep_ep.HybridEPBuffer(me.group, 128, 4, 2)
    deep_ep.Buffer(me.group).clean_low_latency_buffer(4, 128, 4)
    assert [built._exchange.config.timeout for built in me.built] == [70, 45, 45, 45]
    assert [built.transport for built in me.built] == ["gloo", "gin", "gin", "gin"]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"timeout": 0}, ValueError, "timeout must be positive and finite, not 0"),
        ({"timeout": "5"}, TypeError, "timeout must be a number of seconds"),
        ({"timeout": 5, "transport": "mpi"}, ValueError, "transport must be .* not 'mpi'"),
    ],
)
def test_wrong_settings_install_nothing(monkeypatch, settings, error, message):
    forget_modules(monkeypatch)
    with pytest.raises(error, match=message):
        hybrid_ep.compat.install(**settings)
    assert "deep_ep" not in sys.modules and not os.environ[_cache.TIMEOUT]


def test_it_never_replaces_an_imported_deep_ep(monkeypatch):
    forget_modules(monkeypatch)
    sys.modules["deep_ep"] = real = ModuleType("deep_ep")
    with pytest.raises(hybrid_ep.HybridEPError, match="Another deep_ep is already imported"):
        hybrid_ep.compat.install()
    assert sys.modules["deep_ep"] is real and "hybrid_ep_cpp" not in sys.modules


def test_it_warns_when_it_is_too_late_for_megatron(monkeypatch):
    forget_modules(monkeypatch)
    sys.modules["megatron.core.transformer.moe.fused_a2a"] = ModuleType("fused_a2a")
    with pytest.warns(RuntimeWarning, match="before importing Megatron"):
        hybrid_ep.compat.install()


@pytest.mark.ranks(2, backends=["cpu"])
def test_torchs_default_device_and_type_do_not_matter(me):
    """DeepEP's programs change both."""
    deep_ep, ids = import_deep_ep(me), torch.tensor([[0, 1]] * 4)
    x, weights = torch.ones(4, 128, dtype=torch.bfloat16), torch.full((4, 2), 1 + 2**-20)
    me.cleanup.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("meta"):
        hybrid, buffer = deep_ep.HybridEPBuffer(me.group, 128, 4, 1), deep_ep.Buffer(me.group)
        routing = {"topk_idx": ids, "topk_weights": weights}
        rows, probs, _, counts, handle = hybrid.dispatch_with_permute(hidden=x, **routing)
        results = [hybrid.combine_with_unpermute(hidden=rows, probs=probs, handle=handle)]
        rows, probs, _, handle = hybrid.dispatch(x, **routing)
        results.append(hybrid.combine(rows, probs / 2, handle))
        assert counts.tolist() == handle[3].tolist() == [8]
        _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 2)
        rows, _, probs, _, handle, _ = buffer.dispatch(
            x, None, None, None, in_rank, per_expert, **routing, num_worst_tokens=8
        )
        results.append(buffer.combine(rows, handle, probs)[:2])
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 4, 2, use_fp8=False)
        results.append((buffer.low_latency_combine(rows, ids, weights, handle)[0], weights))
    assert all(torch.equal(y, 2 * x) and torch.equal(probs, weights) for y, probs in results)
