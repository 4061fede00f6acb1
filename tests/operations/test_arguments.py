"""A wrong argument raises before anything is sent, and leaves the buffer usable."""

import copy
import gc
import resource
import sys

import psutil
import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep import combine, dispatch
from hybrid_ep._protocol.backend import find_backend

from ..cases import Case, check_case

GOOD = {"hidden_size": 64, "num_experts": 4, "top_k": 2, "max_tokens": 8, "device": "cpu"}


@pytest.mark.parametrize(
    ("wrong", "error", "match"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1"),
        ({"hidden_size": 64.0}, TypeError, "hidden_size must be an integer"),
        ({"hidden_size": 2**23 + 1}, ValueError, "hidden_size .* limit"),
        ({"num_experts": True}, TypeError, "num_experts"),
        ({"num_experts": 8193}, ValueError, "num_experts .* limit of 8,192"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"top_k": 1025}, ValueError, "top_k .* limit of 1,024"),
        ({"max_tokens": -1}, ValueError, "max_tokens"),
        ({"max_tokens": 2**24 + 1}, ValueError, "max_tokens .* limit"),
        ({"max_tokens": 2**24, "top_k": 65}, ValueError, "limit of 1,073,741,824 rows"),
        ({"dtype": torch.int8}, TypeError, "dtype must be one of"),
        ({"dtype": "bfloat16"}, TypeError, "dtype must be one of"),
        ({"device": "meta"}, ValueError, "CUDA device or the CPU"),
        ({"device": "gpu"}, ValueError, "device 'gpu' is not valid"),
        ({"device": "cuda:99"}, ValueError, "cuda:99"),
        ({"num_sms": 0}, ValueError, "num_sms"),
        ({"ranks_per_node": 0}, ValueError, "ranks_per_node"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": None}, TypeError, "timeout"),
        ({"transport": "rdma"}, ValueError, 'transport must be .*"gin".* not "rdma"'),
        ({"transport": True}, TypeError, "transport"),
        ({"group": "world"}, TypeError, "process group"),
        ({"group": torch.distributed.GroupMember.NON_GROUP_MEMBER}, ValueError, "not in the group"),
    ],
)
def test_wrong_settings(wrong, error, match):
    with pytest.raises(error, match=match):
        hybrid_ep.Buffer(**{"group": None} | GOOD | wrong)


@pytest.mark.ranks(2, backends=["cpu"])
def test_settings_that_do_not_suit_the_group(me):
    with pytest.raises(ValueError, match="multiple of the group's size"):
        me.buffer(num_experts=5)
    with pytest.raises(ValueError, match=r"window of .* past the limit"):
        me.buffer(hidden_size=2**20, max_tokens=2**16)


@pytest.mark.ranks(2, "2x1", backends=["cpu"])
def test_a_transport_is_never_a_silent_fallback(me):
    assert me.buffer(transport="gloo" if me.rank else None).transport == "gloo"
    with pytest.raises(ValueError, match="transport must be the same on every rank"):
        me.buffer(transport="gin" if me.rank else None)
    for name in ("nccl", "gin"):
        if me.nodes == 1:
            assert me.buffer(transport=name).transport == name
            continue
        with pytest.raises(hybrid_ep.HybridEPError, match=f'transport="{name}" needs GPUs'):
            me.buffer(transport=name)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


@pytest.mark.ranks(2, backends=["cpu", "cuda-tma"])
def test_wrong_calls_on_one_rank_send_nothing(me):
    buffer = me.buffer()
    ids = torch.tensor([[0, 2]] * 5, device=me.device)
    plan = buffer.plan(ids)
    x = torch.ones(5, 64, dtype=torch.bfloat16, device=me.device)
    rows = x.new_ones(plan.num_rows, 64)
    wrapped = torch.Tensor._make_wrapper_subclass(Wrapper, x.shape, dtype=x.dtype, device=x.device)
    calls = [
        (TypeError, "routing must be a tensor", buffer.plan, [[0, 1]]),
        (TypeError, "routing must be one of", buffer.plan, ids.float()),
        (TypeError, "routing must be one of", buffer.plan, ids.byte()),
        (ValueError, r"shape is \[10\]", buffer.plan, ids.view(-1)),
        (ValueError, "each of the 4 experts", buffer.plan, ids.bool()),
        (ValueError, "routing is on meta", buffer.plan, ids.to("meta")),
        (ValueError, "elements, past the limit", buffer.plan, ids[:1, :1].expand(2**21, 2**10)),
        (ValueError, "pad_multiple", lambda: buffer.plan(ids, pad_multiple=0)),
        (ValueError, "pad_multiple .* limit", lambda: buffer.plan(ids, pad_multiple=2**15)),
        (TypeError, "pad_multiple", lambda: buffer.plan(ids, pad_multiple=None)),
        (TypeError, "plan must come from", dispatch, x, ids),
        (ValueError, "the plan has 5 tokens", dispatch, x[:4], plan),
        (ValueError, "the plan has 5 tokens", dispatch, x[:, None], plan),
        (ValueError, "wider than the buffer's", dispatch, x.repeat(1, 2), plan),
        (ValueError, "wider than the buffer's", dispatch, x.float(), plan),
        (TypeError, "x must be one of", dispatch, x.short(), plan),
        (TypeError, "ordinary dense tensor", dispatch, x.to_sparse(), plan),
        (TypeError, "ordinary dense tensor", dispatch, wrapped, plan),
        (ValueError, "routing's shape", dispatch, x, plan, x[:, :4]),
        (TypeError, "probs must be one of", dispatch, x, plan, ids),
        (ValueError, "the plan has 10 rows", combine, x, plan),
        (ValueError, r"weights must be \[10\]", combine, rows, plan, rows[:, :1]),
        (TypeError, "weights must be a tensor", combine, rows, plan, 1.0),
        (TypeError, "cannot be copied", copy.deepcopy, plan),
        (TypeError, "cannot be copied", copy.deepcopy, buffer),
    ]
    for error, match, call, *arguments in calls if me.rank == 0 else []:
        with pytest.raises(error, match=match):
            call(*arguments)
    check_case(me, Case(), buffer)


def test_cuda_without_the_extension_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "hybrid_ep._cuda.backend", None)
    with pytest.raises(hybrid_ep.HybridEPError, match=r"nvcc .*pip install"):
        find_backend(torch.device("cuda", 0))


@pytest.mark.ranks(2, backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_an_integer_map_is_not_taken_for_ids(me, dtype):
    buffer = me.buffer()
    for row in ([0, 0, 1, 1], [1, 1, 1, 1]):
        routing = torch.tensor([row] * 8, dtype=dtype, device=me.device)
        for options in ({}, {"capacity": 64}):
            with pytest.raises(ValueError, match="pass it as a boolean map"):
                buffer.plan(routing, **options)
    for row, counts in ([3, 0, 1, 1], [16, 32, 0, 16]), ([0, 1, -1, -1], [16, 16, 0, 0]):
        plan = buffer.plan(torch.tensor([row] * 8, dtype=dtype, device=me.device))
        assert plan.split_sizes == counts[2 * me.rank :][:2]
    # Where the buffer was built for so many, they are ids.
    assert me.buffer(top_k=4).plan(routing).split_sizes == [0, 64 * (me.rank == 0)]


class Forwarding(dist.ProcessGroup):
    """As RL trainers make, so that they can destroy the real group and build it again."""

    def __init__(self, inner, rank, size):
        super().__init__(rank, size)
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.ranks(2, "2x1", backends=["cpu", "cuda-tma"])
def test_groups_outside_torchs_tables(me):
    real, place = me.group, (me.rank, me.size)
    groups = [Forwarding(real, *place), Forwarding(Forwarding(real, *place), *place)]
    if hasattr(real, "get_group_store"):  # torch 2.6 gives no way to a stateless group's store
        store = dist.PrefixStore(f"stateless {me.backend} {me.nodes}", real.get_group_store())
        groups.append(dist.ProcessGroup(store, *place))
    for me.group in groups:
        check_case(me, Case())
    me.group = Forwarding(None, *place)
    with pytest.raises(ValueError, match="Forwarding that has no store"):
        me.buffer()


@pytest.mark.ranks(2, backends=["cpu"])
def test_a_cap_on_addresses_is_named_with_what_is_needed(me):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    me.cleanup.callback(resource.setrlimit, resource.RLIMIT_AS, limits)
    gc.collect()
    # One rank may still hold an earlier test's buffer, and all raise the same rank's error.
    cap = max(me.gather(psutil.Process().memory_info().vms >> 30)) + 100
    resource.setrlimit(resource.RLIMIT_AS, (cap << 30, limits[1]))
    with pytest.raises(
        hybrid_ep.HybridEPError, match=rf"128 GiB in all, but `ulimit -v` .* {cap:,} GiB"
    ):
        me.buffer()
