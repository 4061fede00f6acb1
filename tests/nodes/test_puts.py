"""`transport="gin"`. With pytest's `--transport gin`, every other test between nodes uses it too.

On the CPU, gloo stands in for a one-sided engine, to try the steps and the registrations.
"""

import pytest
import torch

import hybrid_ep
from hybrid_ep import HybridEPError, PeerTimeout
from hybrid_ep._transport.engines import GlooEngine

from ..cases import Case, Group, check_case
from ..harness import transport_on
from ..lifecycle import test_failures
from . import gin

GPU = ["cuda-tma"]


def network_of(me):
    if transport_on(me.backend) != "gin":
        pytest.skip("needs --transport gin")
    return gin.network()


@pytest.mark.ranks("2x2", backends=["cpu"])
@pytest.mark.parametrize("rounds", [1, 5])
def test_the_one_sided_steps_give_the_same_results(me, rounds):
    me.pretend_to_put()
    me.use_rounds(rounds)
    check_case(me, Case(tokens=(28, 9, 0, 17), top_k=(3,)))


@pytest.mark.ranks("2x2", backends=["cpu", *GPU])
def test_a_registered_window_grows_and_is_suspended(me):
    calls = me.pretend_to_put() if me.backend == "cpu" else network_of(me) and None
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer(hidden_size=4096)
    plan, windows = group.plan(me, buffer), buffer._exchange.backend.windows
    x = buffer.input_tensor(len(group.xs[me.rank])).copy_(torch.ones(4096))
    sizes = [windows.nbytes]
    buffer.plan(torch.zeros(300, 2, dtype=torch.int64, device=me.device))
    sizes.append(windows.nbytes)
    assert (hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan) == 2).all()
    buffer.reserve(max_tokens=900)
    sizes.append(windows.nbytes)
    assert sizes == sorted(set(sizes)) and windows.is_one_allocation(range(windows.nbytes))
    buffer.suspend()
    assert buffer.nbytes == 0
    buffer.resume()
    x = group.xs[me.rank].to(me.device)
    group.assert_dispatched(me.rank, hybrid_ep.dispatch(x, plan)[0], group.xs)
    assert buffer.stats().calls >= 5
    assert calls is None or calls == [False, True] * 3


@pytest.mark.ranks("2x2", backends=["cpu"])
@pytest.mark.parametrize("call", ["create", "attach"])
def test_a_window_that_cannot_grow_stays_registered(me, call):
    calls = me.pretend_to_put()
    test_failures.test_memory_that_fails_on_one_rank_fails_on_all_and_changes_nothing(me, call)
    assert calls == [False, True]


@pytest.mark.ranks("2x2", backends=["cpu"])
@pytest.mark.parametrize("call", ["plan", "resume"])
def test_a_registration_that_fails_is_final_on_every_rank(me, call):
    def refuse(_):
        raise RuntimeError("no more keys")

    me.pretend_to_put()
    buffer, routing = me.buffer(), torch.zeros(300, 2, dtype=torch.int64)
    if me.rank == 2:
        me.patch(GlooEngine, "register", refuse)
    if call == "resume":
        buffer.suspend()
    for attempt in (
        buffer.resume if call == "resume" else lambda: buffer.plan(routing),
        buffer.check,
    ):
        with pytest.raises(HybridEPError, match=r"rank 2 .* could not register .*no more keys"):
            attempt()


@pytest.mark.ranks("2x2", backends=["cpu"])
def test_an_interrupt_while_no_window_is_mapped_touches_none(me):
    def interrupt(*_):
        raise KeyboardInterrupt

    me.pretend_to_put()
    buffer, routing = me.buffer(), torch.zeros(300, 2, dtype=torch.int64)
    if me.rank == 1:
        me.patch(buffer._exchange.backend.windows._memory, "move", interrupt)
    with pytest.raises(KeyboardInterrupt if me.rank == 1 else PeerTimeout):
        buffer.plan(routing)
    with pytest.raises(HybridEPError):
        buffer.plan(routing[:1])


@pytest.mark.ranks("2x2", "2x4", "4x1", backends=GPU, quick=["2x4"])
def test_puts_that_overtake_each_other(me):
    network = network_of(me)
    before = network.overtakes()
    me.use_rounds(7)
    buffer = me.buffer()
    for seed in range(3):
        check_case(me, Case(tokens=(28, 9, 0, 17), seed=seed), buffer)
    assert network.overtakes() > before


@pytest.mark.ranks("2x2", "4x1", backends=GPU)
@pytest.mark.parametrize("tokens", [256, 64], ids=["full", "a quarter full"])
def test_a_static_plan_puts_no_more_than_an_exact_one(me, tokens):
    network = network_of(me)
    group = Group(Case((tokens,), hidden=2048), me.size, me.nodes)
    buffer = me.buffer(hidden_size=2048, max_tokens=256)
    x, routing = group.xs[me.rank].to(me.device), group.routings[me.rank].to(me.device)

    def bytes_of_a_layer(**options):
        buffer.reset_stats()
        me.meet()
        before = network.bytes_put()
        plan = buffer.plan(routing, **options)
        assert torch.equal(hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan), 2 * x)
        me.meet()
        assert buffer.stats().network_bytes <= network.bytes_put() - before
        return network.bytes_put() - before, buffer.stats().network_bytes

    (exact, exact_rows), (static, static_rows) = bytes_of_a_layer(), bytes_of_a_layer(capacity=4096)
    assert static <= 1.02 * exact and static_rows == exact_rows > 0


@pytest.mark.ranks("2x2", "4x1", backends=GPU)
def test_both_transports_give_the_same_bits_from_the_same_memory(me):
    network_of(me)
    group = Group(Case((28, 9, 0, 17), top_k=(3,)), me.size, me.nodes)
    x, probs = group.xs[me.rank].to(me.device), group.probs[me.rank].to(me.device)

    def run(transport):
        buffer = me.buffer(transport=transport)
        plan = group.plan(me, buffer)
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
        results = rows, row_probs, hybrid_ep.combine(rows, plan, row_probs)
        buffer.check()
        return results, buffer.nbytes

    (sent, nbytes), (put, nbytes_of_puts) = run("nccl"), run("gin")
    assert all(map(torch.equal, sent, put)) and nbytes_of_puts <= nbytes


@pytest.mark.ranks("2x2", backends=GPU)
def test_graphs_of_mixed_sizes_replay_in_any_order(me):
    """Under either transport. Under GIN they hold no call of NCCL's."""
    buffer, graphs = me.buffer(), []
    for tokens in (32, 0, 5):
        group = Group(Case((tokens,), seed=tokens), me.size, me.nodes)
        x, routing = group.xs[me.rank].to(me.device), group.routings[me.rank].to(me.device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            plan = buffer.plan(routing, capacity=256)
            y = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
        graphs.append((graph, x, y, routing))
    for number in (2, 0, 0, 1, 2, 1, 0):
        graph, x, y, _ = graphs[number]
        x.normal_()
        graph.replay()
        assert torch.equal(y, 2 * x)
    check_case(me, Case(), buffer)


@pytest.mark.ranks("2x2", backends=GPU)
def test_a_network_that_drops_puts_gives_no_result(me):
    network = network_of(me)
    group, buffer = Group(Case(), me.size, me.nodes), me.impatient_buffer(3)
    plan, x = group.plan(me, buffer), group.xs[me.rank].to(me.device)
    buffer.check()
    me.meet()
    if me.rank == 3:
        network.lose_peers()
    me.meet()
    # More than NCCL's queue holds, as a graph's replays would be.
    me.dawdle(0.2)
    results = [hybrid_ep.dispatch(x, plan)[0] for _ in range(20)]
    assert all(rows.isnan().all() for rows in results)
    with pytest.raises(PeerTimeout):
        buffer.check()
    check_case(me, Case())
