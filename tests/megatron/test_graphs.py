"""Megatron's CUDA graphs. On the CPU, a replay repeats the calls as if they were being captured."""

import contextlib
import gc

import pytest
import torch

import hybrid_ep
from megatron_integration import _buffers, _reports

from .experts import GROUPED_TENSOR, make_budgeted_layer, use_grouped_experts
from .layers import (
    REORDERED,
    assert_close,
    make_config,
    make_layer,
    random_tokens,
    seeded_spec,
    train_step,
)
from .ranks import ONE_MOVER, RANKS, run, use_new_buffers  # noqa: F401

pytestmark = pytest.mark.megatron

DROP_AND_PAD = {"moe_expert_capacity_factor": 1.25, "moe_pad_expert_input_to_capacity": True}


@contextlib.contextmanager
def as_if_capturing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_buffers, "is_capturing", lambda _: True)
        yield


def use_a_stream_that_can_capture(me):
    """For warming up too: a parameter's gradient stays with the stream that first used it."""
    if me.device.type == "cuda":
        # Torch's deterministic scatters are not all fit for capture.
        torch.set_deterministic_debug_mode("default")
        me.cleanup.callback(torch.set_deterministic_debug_mode, "warn")
        torch.cuda.synchronize()
        me.cleanup.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        me.cleanup.callback(torch.cuda.synchronize)


def step(layer, x, y_grad):
    parameters = dict(layer.named_parameters())
    y = layer(x)[0]
    gradients = torch.autograd.grad(y, [x, *parameters.values()], y_grad)
    return dict(zip(["inputs", *parameters], gradients, strict=True)) | {"outputs": y.detach()}


class Graph:
    """A layer's forward and backward pass, warmed up and captured for one size of batch."""

    def __init__(self, me, layer, sequence):
        self._me, self._layer, self._sequence, self._graph = me, layer, sequence, None
        self._x = random_tokens(me, layer, sequence, 0).requires_grad_()
        self._y_grad = random_tokens(me, layer, sequence, 1)
        step(layer, self._x, self._y_grad)
        if me.device.type == "cuda":
            gc.collect()  # or an earlier test's graph might be destroyed during this capture
            self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            # NCCL's watchdog polls its events from another thread.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._results = step(layer, self._x, self._y_grad)
        else:
            self.replay(self._x, self._y_grad)

    def replay(self, x, y_grad):
        with torch.no_grad():
            self._x.copy_(x)
            self._y_grad.copy_(y_grad)
        if self._graph:
            self._graph.replay()
            return self._results
        with as_if_capturing():
            return step(self._layer, self._x, self._y_grad)

    def check(self, theirs, seed):
        x, y_grad = (random_tokens(self._me, theirs, self._sequence, seed + n) for n in (0, 50))
        results = self.replay(x, y_grad)
        assert_close(results, step(theirs, x.requires_grad_(), y_grad), REORDERED)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("kind", ["rank capacity", "drop and pad", "drop and pad, grouped"])
def test_whole_layers_replay_with_new_routing(me, kind):
    use_new_buffers(me)
    if kind == "rank capacity":
        ours, theirs = make_budgeted_layer(me, 16.0), make_layer(me, "alltoall")
    elif kind == "drop and pad":
        ours = make_layer(me, "hybrid_ep", **DROP_AND_PAD)
    else:
        ours = make_layer(me, "hybrid_ep", **DROP_AND_PAD, **GROUPED_TENSOR)
        use_grouped_experts(me, ours)
    if kind != "rank capacity":
        theirs = make_layer(me, "alltoall", **DROP_AND_PAD)
    use_a_stream_that_can_capture(me)
    # The second grows the buffer that the first has captured.
    graphs = [Graph(me, ours, sequence) for sequence in (12, 24)]
    assert [buffer.max_tokens for _, buffer in _buffers.every_buffer()] == [48]
    for seed, graph in enumerate(graphs * 2, start=2):
        graph.check(theirs, seed)
    assert not ours.token_dispatcher._comm_manager.over_budget


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_a_summary_between_replays_changes_no_bit(me):
    use_new_buffers(me)
    layer = make_layer(me, "hybrid_ep", **DROP_AND_PAD)
    use_a_stream_that_can_capture(me)
    graph = Graph(me, layer, 24)
    x, y_grad = (random_tokens(me, layer, 24, seed) for seed in (2, 3))
    before = {name: result.clone() for name, result in graph.replay(x, y_grad).items()}
    for _ in range(3):
        assert _reports._own_line(steps=1).transfer > 0
        torch.testing.assert_close(graph.replay(x, y_grad), before, rtol=0, atol=0)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_a_replay_reports_that_it_is_over_budget(me):
    use_new_buffers(me)
    ours, theirs = make_budgeted_layer(me, 2.0), make_layer(me, "alltoall")
    use_a_stream_that_can_capture(me)
    graph, dispatcher = Graph(me, ours, 64), ours.token_dispatcher
    for _ in range(2):
        dispatcher.reset_over_budget()
        graph.check(theirs, seed=2)
        assert not dispatcher.check_over_budget()
        # Every token goes to experts 0 and 1, on rank 0.
        x = ours.router.weight.detach().cpu().pinverse()[:, :2].sum(1).to(me.device)
        graph.replay(x.expand(64, 2, -1), x.expand(64, 2, -1))
        assert bool(dispatcher.check_over_budget()) == (me.rank == 0)


@pytest.mark.ranks(RANKS, backends=["cpu"])
@pytest.mark.parametrize("kind", ["exact", "drop and pad", "rank capacity"])
def test_a_capture_that_cannot_be_served_says_what_to_do(me, kind):
    use_new_buffers(me)
    if kind == "rank capacity":
        layer = make_budgeted_layer(me, 16.0)
    else:
        layer = make_layer(me, "hybrid_ep", **DROP_AND_PAD if kind == "drop and pad" else {})
    with as_if_capturing(), pytest.raises(hybrid_ep.HybridEPError, match="cuda_graph_warmup"):
        train_step(me, layer, 12)
    train_step(me, layer, 12)
    advice = "moe_expert_rank_capacity_factor" if kind == "exact" else "cuda_graph_warmup"
    with as_if_capturing(), pytest.raises(hybrid_ep.HybridEPError, match=advice):
        train_step(me, layer, 24)
    assert train_step(me, layer, 24)[1]["outputs"].isfinite().all()


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_a_warm_up_reserves_for_every_rank_and_only_when_one_has_grown(me):
    use_new_buffers(me)
    layer, reserved = make_layer(me, "hybrid_ep", **DROP_AND_PAD), []
    reserve = hybrid_ep.Buffer.reserve
    me.patch(hybrid_ep.Buffer, "reserve", lambda *a, **k: reserved.append(k) or reserve(*a, **k))
    # Each expert gets as many rows from the second batch as from the first.
    for sequences, calls in (((16, 16, 16, 16), 0), ((8, 24, 16, 16), 1), ((20, 8, 8, 24), 1)):
        eager = train_step(me, layer, sequences[me.rank])[1]
        with as_if_capturing():
            assert_close(train_step(me, layer, sequences[me.rank])[1], eager, REORDERED)
        assert len(reserved) == calls


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_a_warm_up_does_not_hide_an_id_out_of_range(me):
    layer = make_layer(me, "hybrid_ep", **DROP_AND_PAD)
    manager, x = layer.token_dispatcher._comm_manager, random_tokens(me, layer, 2, 0).view(4, -1)
    manager.setup_metadata(torch.full((4, 2), 99 if me.rank == 1 else 0), torch.ones(4, 8))
    with pytest.raises(hybrid_ep.RoutingError, match=r"rank 1.*99|99.*rank 1"):
        manager.dispatch(x)


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_captured_padding_never_drops_a_route_in_silence(me):
    layer = make_layer(me, "hybrid_ep", **DROP_AND_PAD | {"moe_expert_capacity_factor": 5.0})
    use_new_buffers(me)
    layer.router.register_forward_hook(lambda _, __, out: (out[0] + 0.1, out[1]))
    assert train_step(me, layer)[1]["outputs"].isfinite().all()
    with as_if_capturing():
        assert train_step(me, layer)[1]["outputs"].isnan().all()


def make_partly_graphed_layer(me, dispatcher, **settings):
    """Megatron's own layer for partial graphs. After its first call the router's part leaves no
    trace in the dispatcher, as a replay would not."""
    from megatron.core.transformer import cuda_graphs
    from megatron.core.transformer.transformer_layer import MoETransformerLayer

    me.patch(cuda_graphs, "CudaGraphManager", lambda *_, **__: None)
    newer = hasattr(make_config(dispatcher), "cuda_graph_modules")
    scope = {
        "cuda_graph_modules" if newer else "cuda_graph_scope": ["moe_router", "moe_preprocess"]
    }
    config = make_config(
        dispatcher, cuda_graph_impl="local", hidden_dropout=0.0, **scope, **settings
    )
    layer = MoETransformerLayer(config, seeded_spec(config).submodules).to(me.device)
    assert layer.use_partial_cudagraphs
    record, manager = layer._forward_mlp_router, layer.mlp.token_dispatcher._comm_manager

    def replay(*args, **kwargs):
        before = dict(vars(manager))
        outputs = record(*args, **kwargs)
        manager.__dict__ = before
        return outputs

    layer._forward_mlp_router = replay
    return layer


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("budget", [False, True])
def test_partial_graphs_need_no_state_from_the_router(me, budget):
    """With a budget: the second replay, and the third, must still be static."""
    from megatron.core.transformer.transformer_layer import TransformerLayer

    settings = GROUPED_TENSOR | {"moe_expert_rank_capacity_factor": 16.0} if budget else {}
    ours = make_partly_graphed_layer(me, "hybrid_ep", **settings)
    if budget:
        use_grouped_experts(me, ours.mlp)
    config = make_config("alltoall", hidden_dropout=0.0)
    theirs = TransformerLayer(config, seeded_spec(config).submodules).to(me.device)
    rows = []
    ours.mlp.experts.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    for seed in range(3):
        results = []
        for layer in (ours, theirs):
            x = random_tokens(me, layer, 12, seed).requires_grad_()
            layer.zero_grad()
            y = layer._forward_mlp(x)
            y.backward(random_tokens(me, layer, 12, 50))
            gradients = {name: weight.grad for name, weight in layer.mlp.named_parameters()}
            results.append(gradients | {"outputs": y, "inputs": x.grad})
        assert_close(*results, REORDERED)
    assert (rows == [768] * 3) == budget
