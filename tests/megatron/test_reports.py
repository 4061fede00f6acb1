"""The summary of a whole job."""

import contextlib
import functools
import io
import socket
import sys
import time
from types import ModuleType, SimpleNamespace

import pytest

from megatron_integration import _reports
from megatron_integration._reports import Line

from .layers import make_config, make_layer, train_step
from .ranks import ONE_MOVER, RANKS, run, use_layout, use_new_buffers, use_options  # noqa: F401

pytestmark = pytest.mark.megatron


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("trainer", [_reports.MEGATRON_LM, _reports.BRIDGE])
def test_the_last_rank_prints_one_summary_and_feeds_the_writers(me, trainer):
    """With stand-ins for the trainers. test_training.py has Megatron-LM's own."""
    use_layout(me, expert_model_parallel_size=2)
    use_new_buffers(me)
    layer, scalars, logged = make_layer(me, "hybrid_ep", expert_model_parallel_size=2), {}, []

    def step(iteration):
        time.sleep(0.4 * (me.rank == 2))
        train_step(me, layer)
        return iteration

    tensorboard = SimpleNamespace(add_scalar=lambda name, *rest: scalars.update({name: rest}))
    wandb = SimpleNamespace(log=lambda *arguments: logged.append(arguments))
    training = ModuleType(trainer)
    if trainer == _reports.BRIDGE:
        training.train_step = lambda model, global_state: step(global_state.train_state.step)
        state = functools.partial(
            SimpleNamespace, tensorboard_logger=tensorboard, wandb_logger=wandb
        )
        calls = [((None, state(train_state=SimpleNamespace(step=n))), {}) for n in range(10, 14)]
    else:
        training.train_step = step
        training.get_tensorboard_writer = lambda: tensorboard
        training.get_wandb_writer = lambda: wandb
        calls = [((), {"iteration": n}) for n in range(10, 14)]
    train_step(me, layer)
    modules = me.cleanup.enter_context(pytest.MonkeyPatch.context())
    modules.setitem(sys.modules, _reports.MEGATRON_LM, unused := ModuleType("unused"))
    unused.train_step = step
    use_options(me, report_every=3)
    # A script may import its trainer after the launcher has installed us.
    modules.setitem(sys.modules, trainer, training)
    make_config("hybrid_ep")
    with contextlib.redirect_stdout(output := io.StringIO()):
        assert [training.train_step(*args, **kwargs) for args, kwargs in calls] == [10, 11, 12, 13]
    text, host = output.getvalue(), socket.gethostname()
    if me.rank < RANKS - 1:
        assert not (text or scalars or logged)
        return
    assert text.count("hybrid-ep over 3 steps, in 2 group(s)") == 1 and len(text.splitlines()) == 4
    assert "Groups that wait: that of job rank 2 (machine" in text
    assert f"Slow ranks: job rank 2 on {host}," in text and f"Slow hosts: {host}," in text
    assert scalars["hybrid-ep/wait_ms_max"] > (200,) and scalars["hybrid-ep/groups"] == (2, 13)
    assert logged == [({name: value for name, (value, _) in scalars.items()}, 13)]


@pytest.mark.parametrize("cause", ["routing", "machine"])
@pytest.mark.parametrize("is_balanced", [False, True])
def test_spare_experts_are_suggested_only_where_they_would_help(cause, is_balanced):
    line = Line(0, _reports._CAUSES.index(cause), imbalance=1.1 if is_balanced else 1.6)
    line = line._replace(routing_imbalance=1.6, could_balance=not is_balanced)
    text = _reports.describe({0: line}, 10)
    assert ("Try --spare-experts 2" in text) == (cause == "routing" and not is_balanced)
    assert ("1.10), from 1.60 before balancing." in text) == is_balanced


def test_a_large_jobs_summary_is_short_and_blames_no_host_for_the_routing():
    lines = {
        rank: Line(rank & -8, 1 + rank // 8 % 2, 1, 0.01, 0.002, rank % 8 and rank / 1e6, 1.5, host)
        for rank in range(32768)
        for host in [b"node%d" % (rank // 8)]
    }
    first, groups, ranks, hosts = _reports.describe(lines, 10).splitlines()
    assert "4096 group(s)" in first and "32,768 rows dropped" in first
    assert groups.endswith("and 4,093 more.") and "ranks: job rank 32767 on node4095," in ranks
    assert hosts.endswith("and 2,045 more.") and "node4093" in hosts and "node4094" not in hosts
