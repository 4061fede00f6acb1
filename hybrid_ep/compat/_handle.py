"""A handle: DeepEP's tuple, which callers look inside, with our own state beside it."""

from typing import Any, TypeVar

State = TypeVar("State")


class Handle(tuple[Any, ...]):
    """Items that only DeepEP's kernels read are None."""

    state: object


def make_handle(state: object, *items: object) -> Handle:
    handle = Handle(items)
    handle.state = state
    return handle


def state_of(handle: object, kind: type[State], maker: str) -> State:
    state = getattr(handle, "state", None)
    if not isinstance(state, kind):
        raise TypeError(f"handle must be one that {maker} returned, and not a copy of it.")
    return state
