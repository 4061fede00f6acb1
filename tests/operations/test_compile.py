"""A compiled layer gives what the eager one does."""

from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import hybrid_ep

from ..cases import Case, Group
from ..reference import through_fp8

pytestmark = pytest.mark.compile

COMPILERS = ["aot_eager", "inductor"]
ONE_MOVER = ["cpu", "cuda-tma"]
STATIC = {"capacity": 40, "zero_unused": True, "pad_multiple": 4}


def prepare(me):
    torch.compiler.reset()
    # The ranks are daemons, which may have no children.
    me.cleanup.enter_context(torch._inductor.config.patch(compile_threads=1))
    return new_buffer(me)


def new_buffer(me):
    # On a busy machine, one rank may compile for minutes longer than another.
    return me.buffer(dtype=torch.float32, timeout=400)


def inputs(me, tokens=(24, 9), seed=0):
    group = Group(Case(tokens, dtype=torch.float32, seed=seed), me.size, me.nodes)
    x, probs, ids = (
        part[me.rank].to(me.device) for part in (group.xs, group.probs, group.routings)
    )
    return x.requires_grad_(), probs.requires_grad_(), ids


def make_layer(buffer, fp8=False, weighted=True, **options):
    def layer(x, probs, ids):
        plan = buffer.plan(ids, **options)
        rows, row_probs = hybrid_ep.dispatch(2 * x, plan, probs, fp8=fp8)
        if weighted:
            y = hybrid_ep.combine(rows.sin(), plan, row_probs, fp8_backward=fp8)
        else:
            y = hybrid_ep.combine(rows.sin() * row_probs[:, None], plan, fp8_backward=fp8)
        return y + x, plan.tokens_per_expert, plan.expert_offsets, plan.overflowed

    return layer


def assert_agree(compiled, layer, *arguments):
    outcomes = []
    for function in (layer, compiled):
        results = function(*arguments)
        leaves = [tensor for tensor in arguments[:2] if tensor.requires_grad]
        outcomes.append((results, torch.autograd.grad(results[0].square().sum(), leaves)))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


class Counting:
    """A compiler that keeps the graphs that it is given."""

    def __init__(self, name="aot_eager"):
        self.name, self.graphs = name, []

    def __call__(self, graph, examples):
        self.graphs.append(graph)
        return torch._dynamo.lookup_backend(self.name)(graph, examples)


class Block(torch.nn.Module):
    """A router and an expert around a plan, as a model's layer has them."""

    INNER = 200  # the width of the expert's activations, and of nothing else

    def __init__(self, buffer, options=STATIC):
        super().__init__()
        self.buffer, self.options = buffer, options
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.router = torch.nn.Linear(64, buffer.num_experts)
            self.up = torch.nn.Linear(64, self.INNER)
            self.down = torch.nn.Linear(self.INNER, 64)
        self.to(buffer.device)

    def forward(self, x):
        probs, ids = self.router(x).softmax(1).topk(2)
        plan = self.buffer.plan(ids, **self.options)
        rows, row_probs = hybrid_ep.dispatch(2 * x, plan, probs)
        return x + hybrid_ep.combine(self.down(self.up(rows).sin()), plan, row_probs).tanh()


def train(functions, blocks, x):
    """A step through the functions in turn: its result, and the gradients of all that it used."""
    leaves = [x, *(parameter for block in blocks for parameter in block.parameters())]
    for leaf in leaves:
        leaf.grad = None
    for function in functions:
        x = function(x)
    x.square().sum().backward()  # a reentrant checkpoint refuses `autograd.grad`
    return [x.detach().clone(), *(leaf.grad.clone() for leaf in leaves)]


def assert_trains_alike(functions, plain_functions, blocks, x):
    """Returns the number of calls that `functions` made on each block's buffer."""
    expected = train(plain_functions, blocks, x)
    for block in blocks:
        block.buffer.reset_stats()
    torch.testing.assert_close(train(functions, blocks, x), expected, rtol=1e-4, atol=1e-4)
    return [block.buffer.stats().calls for block in blocks]


@pytest.mark.ranks(2, "2x1", backends=ONE_MOVER, slow=["2x1"])
def test_exact_plans(me):
    layer = make_layer(prepare(me), pad_multiple=4)
    compiled = torch.compile(layer, backend="aot_eager")
    for seed, tokens in enumerate([(24, 9), (24, 9), (50, 0)]):
        assert_agree(compiled, layer, *inputs(me, tokens, seed))


@pytest.mark.ranks(1, backends=["cpu"])
@pytest.mark.slow
def test_exact_plans_recompile_none_of_our_functions_more_than_the_users(me):
    block = Block(prepare(me), {})
    compiled = torch.compile(block, backend="aot_eager")
    # One graph for the first size, and one for any. `combine` has two sizes, tokens and rows.
    limits = {"cache_size_limit": 3, "fail_on_cache_limit_hit": True}
    with torch._dynamo.config.patch(limits):
        for tokens in (24, 20, 9, 30):
            assert_trains_alike([compiled], [block], [block], inputs(me, (tokens,))[0])


@pytest.mark.ranks(2, "2x1", backends=ONE_MOVER)
def test_static_plans_make_one_graph_for_any_number_of_tokens(me):
    buffer = prepare(me)
    layer = make_layer(buffer, fp8=True, weighted=False, expert_capacity=16, zero_unused=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for tokens in [(24, 9), (20, 10)]:
        assert_agree(compiled, layer, *inputs(me, tokens))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agree(compiled, layer, *inputs(me, (32, 5)))
    buffer.check()


@pytest.mark.ranks(2, backends=ONE_MOVER)
@pytest.mark.parametrize(
    ("options", "compiler"), [(STATIC, "inductor"), ({}, "aot_eager")], ids=["static", "exact"]
)
@pytest.mark.slow
def test_fp8_in_both_directions(me, options, compiler):
    buffer, group = prepare(me), Group(Case((8, 5), dtype=torch.float32), me.size, me.nodes)
    ids, xs = group.routings[me.rank].to(me.device), group.uneven_tokens()
    x = xs[me.rank].to(me.device)

    def layer(rows, weights, forward, backward):
        plan = buffer.plan(ids, **options)
        dispatched, _ = hybrid_ep.dispatch(x, plan, fp8=forward)
        return dispatched, hybrid_ep.combine(rows, plan, weights, fp8_backward=backward)

    group.options = [{"pad_multiple": 1} | options] * me.size
    group.reroute()
    compiled = torch.compile(layer, backend=compiler, fullgraph=bool(options))
    rows = group.random_rows()[me.rank].to(me.device).requires_grad_()
    ones = torch.ones(len(rows), device=me.device, requires_grad=True)
    for weights, *recipes in ((None, "blockwise", True), (ones, True, "mxfp8")):
        dispatched, y = compiled(rows, weights, *recipes)
        rows_grad, weights_grad = torch.autograd.grad(y, (rows, ones), x, allow_unused=True)
        for found, recipe in zip((dispatched, rows_grad), recipes, strict=True):
            group.assert_moved(me.rank, found, [through_fp8(theirs, recipe) for theirs in xs])
    torch.testing.assert_close(weights_grad, (rows_grad * rows).sum(1), rtol=1e-4, atol=1e-4)


@pytest.mark.ranks(1, 2, backends=ONE_MOVER)
@pytest.mark.parametrize("options", [STATIC, {}], ids=["static", "exact"])
@pytest.mark.slow
def test_inductor(me, options):
    layer = make_layer(prepare(me), **options)
    compiled = torch.compile(layer, fullgraph=bool(options))
    for seed in range(2):
        assert_agree(compiled, layer, *inputs(me, seed=seed))


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_plans_cross_the_edges_of_graphs(me):
    buffer = prepare(me)
    x, probs, ids = inputs(me)

    def make_plan():
        return buffer.plan(ids, **STATIC)

    def use(x, probs, plan):
        lent = buffer.input_tensor(len(x)).copy_(x)
        rows, row_probs = hybrid_ep.dispatch(lent, plan, probs)
        values, scales, _ = hybrid_ep.dispatch_quantized(x, plan)
        moved = hybrid_ep.dispatch_quantized(ids, plan, probs, scales=x)
        return hybrid_ep.combine(rows, plan, row_probs), values.float(), scales, moved

    options = {"backend": "aot_eager", "fullgraph": True}
    for plan in (make_plan(), torch.compile(make_plan, **options)()):
        assert plan.split_sizes == make_plan().split_sizes
        assert_agree(torch.compile(use, **options), use, x.detach(), probs, plan)


@pytest.mark.ranks(2, backends=["cpu"])
def test_a_call_whose_result_is_unused_is_still_made(me):
    buffer = prepare(me)
    x, _, ids = inputs(me)

    def layer(x):
        rows, _ = hybrid_ep.dispatch(x, buffer.plan(ids, **STATIC))
        return rows if me.rank == 0 else x + 1

    torch.compile(layer, backend="aot_eager", fullgraph=True)(x.detach())
    assert_agree(*[make_layer(buffer)] * 2, *inputs(me))


def save_ours(context, operator, *arguments, **keywords):
    ours = operator.namespace == "hybrid_ep"
    return CheckpointPolicy.MUST_SAVE if ours else CheckpointPolicy.PREFER_RECOMPUTE


SAVING_OURS = partial(create_selective_checkpoint_contexts, save_ours)


@pytest.mark.ranks(2, backends=["cpu"])
def test_checkpointing(me):
    layer = make_layer(prepare(me), **STATIC)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)

    def outside(*arguments):
        return checkpoint(compiled, *arguments, use_reentrant=False)

    def inside(*arguments):
        return checkpoint(layer, *arguments, use_reentrant=False, context_fn=SAVING_OURS)

    assert_agree(outside, layer, *inputs(me))
    assert_agree(torch.compile(inside, backend="aot_eager", fullgraph=True), layer, *inputs(me))


def recomputing(function, policy=None, reentrant=False):
    options = {"use_reentrant": reentrant}
    if policy is not None:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, policy)
    return lambda x: checkpoint(function, x, **options)


def recompute_all(context, operator, *arguments, **keywords):
    return CheckpointPolicy.MUST_RECOMPUTE


def save_products(context, operator, *arguments, **keywords):
    is_product = operator is torch.ops.aten.addmm.default
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


def within_another(function, **options):
    return recomputing(lambda x: function(x + 1) - 1, **options)


CHECKPOINTS = {
    "plain": recomputing,
    "wrapper": checkpoint_wrapper,
    "reentrant": partial(recomputing, reentrant=True),
    "nested": lambda block: within_another(recomputing(block)),
    "recompute_all": partial(recomputing, policy=recompute_all),
    "save_ours": partial(recomputing, policy=save_ours),
    "policy_inside": lambda block: within_another(recomputing(block, recompute_all)),
    "policy_outside": lambda block: within_another(recomputing(block), policy=recompute_all),
}
# A plan, a dispatch, a combine and two backward passes; and with the first three repeated.
CALLS, CALLS_REPEATED = 5, 8


def widths_saved(function, x):
    widths = set()

    def note(tensor):
        widths.update(tensor.shape[1:] if len(tensor.shape) == 2 and len(tensor) == 40 else ())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(x).sum().backward()
    return widths


@pytest.mark.ranks(2, backends=ONE_MOVER)
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.slow
def test_a_checkpoint_in_a_graph_recomputes_all_but_our_calls(me, kind, compiler):
    block, x = Block(prepare(me)), inputs(me)[0]
    function = CHECKPOINTS[kind](block)
    compiled = torch.compile(function, backend=compiler, fullgraph=True)
    plain = (lambda x: block(x + 1) - 1) if "side" in kind or kind == "nested" else block
    assert assert_trains_alike([compiled], [plain], [block], x) == [CALLS]
    assert widths_saved(block, x) == {64, Block.INNER}
    assert widths_saved(compiled, x) == {64}


@pytest.mark.ranks(4, "2x2", backends=ONE_MOVER)
@pytest.mark.slow
def test_ranks_with_different_graphs_and_checkpoints_stay_in_step(me):
    """The branches are independent, and their calls look alike, so only the order pairs them."""
    buffer = prepare(me)
    blocks, x = [Block(buffer), Block(buffer)], inputs(me, (24, 0, 1, 9))[0]

    def branches(first, second):
        return lambda x: first(x.sin()) * second(x.cos())

    plain = branches(*blocks)
    function, compiler = [
        (recomputing(plain), "inductor"),
        (branches(*map(recomputing, blocks)), "aot_eager"),
        (recomputing(plain, save_products), "aot_eager"),
        (plain, "aot_eager"),
    ][me.rank]
    compiled = torch.compile(function, backend=compiler, fullgraph=True)
    assert assert_trains_alike([compiled], [plain], blocks, x) == [2 * CALLS] * 2


@pytest.mark.ranks(2, backends=["cpu"])
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.slow
def test_a_checkpoint_in_a_graph_takes_a_plan_from_outside_and_quantized_rows(me, compiler):
    buffer = prepare(me)

    def use(x, probs, plan):
        values, scales, _ = hybrid_ep.dispatch_quantized(x, plan)
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
        return (hybrid_ep.combine(rows * (values.float() * scales), plan, row_probs),)

    inside = partial(checkpoint, use, use_reentrant=False)
    compiled = torch.compile(lambda *each: inside(*each), backend=compiler, fullgraph=True)
    x, probs, ids = inputs(me)
    assert_agree(compiled, use, x, probs, buffer.plan(ids, **STATIC))


@pytest.mark.ranks(2, backends=["cpu"])
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("kind", ["plain", "reentrant", "recompute_all"])
@pytest.mark.slow
def test_a_checkpoint_around_a_graph_repeats_our_calls(me, kind, compiler):
    block, x, counting = Block(prepare(me)), inputs(me)[0], Counting(compiler)
    compiled = torch.compile(block, backend=counting, fullgraph=True)
    # First without a policy: under one, old versions of torch stop compiling a function for good.
    assert assert_trains_alike([compiled], [block], [block], x) == [CALLS] and counting.graphs
    around = CHECKPOINTS[kind](compiled)
    assert assert_trains_alike([around], [block], [block], x) == [CALLS_REPEATED]


@pytest.mark.ranks(2, backends=["cpu"])
@pytest.mark.parametrize("kind", ["plain", "wrapper"])
@pytest.mark.slow
def test_a_checkpoint_with_an_exact_plan_runs_eagerly(me, kind):
    block, x = Block(prepare(me), {"pad_multiple": 4}), inputs(me, (24, 0))[0]
    compiled = torch.compile(CHECKPOINTS[kind](block), backend="aot_eager")
    assert assert_trains_alike([compiled], [block], [block], x) == [CALLS_REPEATED]


@pytest.mark.ranks(2, backends=["cpu"])
@pytest.mark.parametrize("budget", [0.0, 0.3])
@pytest.mark.skipif(torch.__version__ < "2.8", reason="its budget ignores what must be saved")
@pytest.mark.slow
def test_a_memory_budget_recomputes_all_but_our_calls(me, budget):
    block, x = Block(prepare(me)), inputs(me)[0]
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert assert_trains_alike([compiled], [block], [block], x) == [CALLS]
        assert widths_saved(compiled, x) == {64}


@pytest.mark.ranks(2, backends=ONE_MOVER)
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_checkpointed_layers_with_a_buffer_each_share_one_graph(me, compiler):
    first = prepare(me)
    with torch.inference_mode():
        second = new_buffer(me)
    blocks, counting = [Block(each) for each in (first, second, new_buffer(me))], Counting(compiler)
    layers = [
        torch.compile(checkpoint_wrapper(block), backend=counting, fullgraph=True)
        for block in blocks
    ]
    order = [0, 1, 2, 1, 2, 2]
    steps = [[each[index] for index in order] for each in (layers, blocks)]
    assert assert_trains_alike(*steps, blocks, inputs(me)[0]) == [CALLS, 2 * CALLS, 3 * CALLS]
    assert len(counting.graphs) == 1


@pytest.mark.ranks(1, backends=["cpu"])
@pytest.mark.parametrize("dynamic", [None, False, True])
@pytest.mark.slow
def test_plans_and_closures_of_many_buffers_share_one_graph(me, dynamic):
    buffers = [prepare(me), *(new_buffer(me) for _ in range(9))]  # past the limit of recompiling
    options = {"backend": (counting := Counting()), "fullgraph": True, "dynamic": dynamic}
    x, probs, ids = inputs(me)

    def use(x, probs, plan):
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
        return (hybrid_ep.combine(rows.sin(), plan, row_probs),)

    for buffer in buffers:
        layer = make_layer(buffer, **STATIC)
        assert_agree(torch.compile(layer, **options), layer, x, probs, ids)
        assert_agree(torch.compile(use, **options), use, x, probs, buffer.plan(ids, **STATIC))
    assert [buffer.stats().calls for buffer in buffers] == [4 * CALLS - 1] * 10
    assert len(counting.graphs) == 2


@pytest.mark.ranks(1, backends=["cpu"])
@pytest.mark.slow
def test_an_input_tensor_past_the_first_size_needs_no_new_graph(me):
    buffer, counting = prepare(me), Counting()
    buffer.reserve(max_tokens=100)

    @torch.compile(backend=counting, fullgraph=True, dynamic=True)
    def fill(x):
        return buffer.input_tensor(len(x)).copy_(x)

    for tokens in (20, 90):
        x = inputs(me, (tokens,))[0].detach()
        assert torch.equal(fill(x), x)
    assert len(counting.graphs) == 1


@pytest.mark.ranks(1, backends=["cpu"])
@pytest.mark.slow
def test_inductor_would_record_cuda_graphs_for_each_buffer(me):
    """Inductor's own choice between recording and replaying, with a stand-in for the recording."""
    from torch._inductor import compile_fx, cudagraph_trees

    blocks = [Block(prepare(me)), Block(new_buffer(me)), Block(new_buffer(me))]
    recordings = []

    def calls():
        return torch.tensor([block.buffer.stats().calls for block in blocks])

    def record(function, arguments, *_, **__):
        buffers_used = []
        recordings.append(buffers_used)

        def replay(arguments):
            before, results = calls(), function(arguments)
            buffers_used.append((calls() - before).nonzero().item())
            return results

        return replay, replay(arguments)

    def with_cuda_graphs(*arguments, **options):
        compiled = compile_fx.compile_fx_inner(*arguments, **options)
        kind = {name: options.get(name, False) for name in ("is_backward", "is_inference")}
        compiled.current_callable = compile_fx.cudagraphify(
            compiled.current_callable, device_index=0, stack_traces=[], **kind
        )
        return compiled

    me.patch(cudagraph_trees, "cudagraphify", record)
    me.cleanup.enter_context(torch._inductor.config.patch(fx_graph_cache=False))
    me.cleanup.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
    compiler = partial(compile_fx.compile_fx, inner_compile=with_cuda_graphs)
    layers = [torch.compile(block, backend=compiler, fullgraph=True) for block in blocks]
    for seed in range(2):
        assert_trains_alike(layers, blocks, blocks, inputs(me, seed=seed)[0])
    assert recordings == [[index] * 2 for index in (0, 1, 2, 2, 1, 0)]  # forward, and backward


@pytest.mark.ranks(1, 2, backends=["cuda-tma"])
@pytest.mark.slow
def test_reduce_overhead_replays_each_buffers_own_kernels(me):
    blocks = [Block(prepare(me)), Block(new_buffer(me))]
    layers = [torch.compile(block, mode="reduce-overhead", fullgraph=True) for block in blocks]
    torch._dynamo.utils.counters.clear()
    for seed in range(4):  # to warm up, to record, and to replay
        torch.compiler.cudagraph_mark_step_begin()
        steps, x = [[*each, each[1]] for each in (layers, blocks)], inputs(me, seed=seed)[0]
        assert assert_trains_alike(*steps, blocks, x) == [CALLS, 2 * CALLS]
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]


@pytest.mark.ranks(1, backends=["cpu"])
@pytest.mark.slow
def test_a_graph_has_no_symbol_where_that_would_cost_it_its_cuda_graph(me):
    block, counting = Block(prepare(me)), Counting()
    compiled = torch.compile(block, backend=counting, fullgraph=True)
    with torch._inductor.config.patch({"triton.cudagraph_skip_dynamic_graphs": True}):
        assert_trains_alike([compiled], [block], [block], inputs(me)[0])
    (graph,) = counting.graphs
    examples = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    assert examples and not any(isinstance(example, torch.SymInt) for example in examples)


@pytest.mark.ranks(1, backends=["cpu"])
def test_an_input_tensor_from_outside_is_refused(me):
    buffer = prepare(me)
    x, _, ids = inputs(me)
    plan = buffer.plan(ids, **STATIC)
    compiled = torch.compile(lambda x: hybrid_ep.dispatch(x, plan), backend="aot_eager")
    with pytest.raises(ValueError, match="cannot take an input tensor"):
        compiled(buffer.input_tensor(len(x)))


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_combine_with_probs(me):
    buffer = prepare(me)

    def round_trip(x, probs, ids):
        plan = buffer.plan(ids, capacity=100)
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
        return hybrid_ep.combine_with_probs(rows, plan, row_probs)

    x, probs, ids = inputs(me)
    y, returned = torch.compile(round_trip, fullgraph=True, backend="aot_eager")(x, probs, ids)
    assert torch.equal(y, 2 * x) and torch.equal(returned, probs) and not y.requires_grad


@pytest.mark.ranks(2, "2x1", backends=["cpu"])
@pytest.mark.parametrize("options", [{}, STATIC], ids=["exact", "static"])
def test_the_compiler_stays_out_of_a_call_that_it_has_given_up_on(me, options):
    """It then runs that frame as Python, but would still compile each frame below it."""
    layer, traced = make_layer(prepare(me), **options), []
    for call in (layer, hybrid_ep.Buffer.plan, hybrid_ep.dispatch, hybrid_ep.combine):
        torch._dynamo.eval_frame.skip_code(call.__code__)
        me.cleanup.callback(torch._dynamo.reset_code, call.__code__)

    def compiler(graph, _):
        traced.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    assert_agree(torch.compile(layer, backend=compiler), layer, *inputs(me))
    assert not [stack for stack in traced if "/_cpu/" in stack or "/_protocol/" in stack]
