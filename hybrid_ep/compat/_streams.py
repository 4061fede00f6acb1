"""DeepEP's events, and the stream that its asynchronous calls run on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Results = TypeVar("Results")


class EventHandle:
    """The work queued on the current stream so far."""

    def __init__(self) -> None:
        # Before CUDA has started there is none, and on the CPU it must not be started.
        self._event = None
        if torch.cuda.is_initialized():
            self._event = torch.cuda.current_stream().record_event()

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """The end of an asynchronous call. A `with` block waits for it as it ends."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self.hook_after_wait: Callable[[], Any] | None = None
        self._release_at_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """The first wait also calls the hook, and returns its result."""
        if self.event is None:
            raise RuntimeError(
                "There is no event to wait for: the call had async_finish=False or "
                "async_with_compute_stream=False, or an earlier wait released it."
            )
        self.event.current_stream_wait()
        hook, self.hook_after_wait, result = self.hook_after_wait, None, None
        if hook is not None:
            result = hook()
            self.event = EventHandle()  # so that other streams wait for the hook's work too
        if release_handle:
            self.event = None
        return result

    wait = current_stream_wait

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        if self.hook_after_wait is not None:
            raise RuntimeError("This event has a hook already.")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        self._release_at_exit = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *_: object) -> None:
        if self.event is not None:
            self.current_stream_wait(self._release_at_exit)
        self._release_at_exit = False


Event = EventOverlap | EventHandle | None  # V1 passes the first, and V2 the second


def check_event(name: str, event: object) -> None:
    if not isinstance(event, Event):
        raise TypeError(
            f"{name} must be an EventOverlap or an EventHandle, not {type(event).__name__}."
        )


def wait_for(event: Event) -> None:
    handle = event.event if isinstance(event, EventOverlap) else event
    if handle is not None:
        handle.current_stream_wait()


class SideStream:
    @functools.cached_property
    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)

    def run(
        self,
        work: Callable[[], Results],
        inputs: Sequence[Any],
        previous_event: Event,
        async_finish: bool,
    ) -> tuple[Results, EventOverlap]:
        """`inputs` are all the tensors that `work` reads or overwrites. The first is not None."""
        check_event("previous_event", previous_event)
        device = inputs[0].device
        # In a graph, a second stream would keep its tensors' memory until the capture ends.
        eager_on_gpu = device.type == "cuda" and not is_capturing(device)
        if not (async_finish and eager_on_gpu):
            if eager_on_gpu and "stream" in vars(self):
                # All of DeepEP's calls share a stream, so callers need no event between two.
                torch.cuda.current_stream(device).wait_stream(self.stream)
            wait_for(previous_event)
            results = work()
            return results, EventOverlap(EventHandle() if async_finish else None)
        caller, side = torch.cuda.current_stream(device), self.stream
        # Even with a previous event: Megatron makes an input contiguous after recording its event.
        side.wait_stream(caller)
        for tensor in _tensors(inputs):
            tensor.record_stream(side)
        with torch.cuda.stream(side):
            wait_for(previous_event)
            results = work()
            finished = EventHandle()
        for tensor in _tensors(results):
            tensor.record_stream(caller)
        return results, EventOverlap(finished)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
