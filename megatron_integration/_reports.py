"""Logging every buffer's report, every so many training steps."""

import functools
from types import ModuleType
from typing import Any

import torch.distributed as dist

from ._buffers import every_buffer, unwrapped


def report_every(steps: int, training: ModuleType) -> None:
    """`training` is Megatron's module with `train_step`. 0 is never."""
    if not isinstance(training.train_step, _ReportingStep):
        vars(training)["train_step"] = _ReportingStep(training.train_step)
    training.train_step.every = steps


class _ReportingStep:
    def __init__(self, train_step: Any) -> None:
        functools.update_wrapper(self, train_step)
        self.every = 0
        self._train_step = train_step
        self._steps = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._train_step(*args, **kwargs)
        self._steps += 1
        if self.every and self._steps >= self.every:
            self._log()
        return result

    def _log(self) -> None:
        for group, buffer in every_buffer():
            report = buffer.report()
            buffer.reset_stats()
            if group.rank() == 0:
                ranks = dist.get_process_group_ranks(unwrapped(group))
                title = (
                    f"hybrid-ep over {self._steps} steps, in the group of the job's ranks {ranks}:"
                )
                print(f"{title}\n{report}", flush=True)
        self._steps = 0
