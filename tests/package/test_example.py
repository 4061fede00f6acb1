"""examples/moe_layer.py against a dense layer, and as a program."""

import re

import pytest
import torch

from examples.moe_layer import MoELayer

from ..programs import run_ranks

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs a grouped GEMM")
TOKENS, HIDDEN, INNER, LOCAL_EXPERTS, TOP_K = 40, 32, 48, 3, 2


def dense(x, router, up, down):
    """Every token through every expert, in fp32 but for the router."""
    probs, ids = (x @ router.T).float().softmax(1).topk(TOP_K)
    weights = probs.new_zeros(len(x), len(router)).scatter(1, ids, probs)
    gate, value = (x.float() @ up.float()).chunk(2, 2)
    return ((torch.nn.functional.silu(gate) * value) @ down.float() * weights.T[..., None]).sum(0)


@pytest.mark.ranks(1, 2, backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize("capacity", [None, 256])
@pytest.mark.parametrize("spare", [0, 2])
def test_the_layer_equals_a_dense_one(me, capacity, spare):
    experts = LOCAL_EXPERTS * me.size
    buffer = me.buffer(num_experts=experts, max_tokens=TOKENS, spare_experts=spare)
    torch.manual_seed(0)
    whole = MoELayer(buffer, HIDDEN, INNER, experts, experts, TOP_K).to(me.device, torch.bfloat16)
    xs, y_grads = torch.randn(2, me.size, TOKENS, HIDDEN).to(me.device, torch.bfloat16)
    ys = torch.stack(
        [dense(x, whole.router.weight, whole.up, whole.down) for x in xs.requires_grad_()]
    )
    ys.backward(y_grads.float())

    layer = MoELayer(buffer, HIDDEN, INNER, experts, LOCAL_EXPERTS, TOP_K, capacity)
    mine = slice(me.rank * LOCAL_EXPERTS, (me.rank + 1) * LOCAL_EXPERTS)
    state = {"router.weight": whole.router.weight, "up": whole.up[mine], "down": whole.down[mine]}
    layer.to(me.device, torch.bfloat16).load_state_dict(state)
    x = xs[me.rank].detach().requires_grad_()
    y = layer(x)
    y.backward(y_grads[me.rank])
    pairs = [(y, ys[me.rank]), (x.grad, xs.grad[me.rank])]
    pairs += [(layer.up.grad, whole.up.grad[mine]), (layer.down.grad, whole.down.grad[mine])]
    for found, right in pairs:
        assert (found.float() - right.float()).norm() < 0.02 * right.float().norm()


@pytest.mark.parametrize("on", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_the_program_learns(on, monkeypatch):
    if on == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = run_ranks(2, "examples/moe_layer.py").stdout
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2
