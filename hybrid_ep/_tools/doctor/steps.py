"""The operations of the self-test. Each makes its inputs now, and is run and checked later."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import Buffer, Plan, combine, dispatch, dispatch_quantized, replicate
from ..._core.layout import BLOCK_VALUES
from .batch import Batch

_LONGEST_WEIGHTS = 64  # rows of an expert's, enough for a replica to travel in several chunks


class Step(NamedTuple):
    operations: int
    run: Callable[[], Sequence[Tensor | None]]
    right: Callable[[], Sequence[Tensor]]


class Context(NamedTuple):
    buffer: Buffer
    batch: Batch
    plan: Callable[[], Plan]  # the batch's, which is made when it is first needed
    salt: int
    width: int

    def inputs(self) -> tuple[Tensor, Tensor]:
        return self.batch.tokens(self.salt, self.width), self.batch.probs(self.salt)

    def dispatched(self) -> tuple[Tensor, Tensor]:
        return self.batch.rows(self.salt, self.width), self.batch.row_probs(self.salt)

    def combined(self, weighted: bool) -> Tensor:
        return self.batch.sums(self.salt, self.width, weighted)


def plain_dispatch(c: Context) -> Step:
    x, probs = c.inputs()
    return Step(1, lambda: dispatch(x, c.plan(), probs), c.dispatched)


def fp8_dispatch(c: Context) -> Step:
    x, probs = c.inputs()
    return Step(1, lambda: dispatch(x, c.plan(), probs, fp8=True), c.dispatched)


def zero_copy_dispatch(c: Context) -> Step:
    c = c._replace(width=c.buffer.hidden_size)
    x, probs = c.inputs()

    def run() -> tuple[Tensor, Tensor | None]:
        source = c.buffer.input_tensor(len(x)).copy_(x) if len(x) <= c.buffer.max_tokens else x
        return dispatch(source, c.plan(), probs)

    return Step(1, run, c.dispatched)


def quantising_dispatch(c: Context) -> Step:
    x, probs = c.inputs()

    def run() -> tuple[Tensor, Tensor | None]:
        values, scales, row_probs = dispatch_quantized(x, c.plan(), probs)
        scales = scales.repeat_interleave(BLOCK_VALUES, 1)[:, : c.width]
        return (values.float() * scales).to(x.dtype), row_probs

    return Step(1, run, c.dispatched)


def dispatch_with_scales(c: Context) -> Step:
    other = c._replace(salt=c.salt + 1, width=min(c.width, 24))
    x, scales = c.inputs()[0].to(torch.int8), other.inputs()[0]
    return Step(
        1,
        lambda: dispatch_quantized(x, c.plan(), scales=scales)[:2],
        lambda: (c.dispatched()[0].to(torch.int8), other.dispatched()[0]),
    )


def plain_combine(c: Context) -> Step:
    rows, _ = c.dispatched()
    return Step(1, lambda: [combine(rows, c.plan())], lambda: [c.combined(weighted=False)])


def dispatch_and_backward(c: Context) -> Step:
    inputs = [tensor.requires_grad_() for tensor in c.inputs()]
    back = c._replace(salt=c.salt + 1)
    gradients = back.dispatched()

    def run() -> Sequence[Tensor]:
        rows, row_probs = dispatch(inputs[0], c.plan(), inputs[1])
        assert row_probs is not None
        return rows, row_probs, *torch.autograd.grad((rows, row_probs), inputs, gradients)

    return Step(
        2, run, lambda: (*c.dispatched(), back.combined(False), c.batch.kept_probs(back.salt))
    )


def weighted_combine_and_backward(c: Context) -> Step:
    rows, weights = (tensor.requires_grad_() for tensor in c.dispatched())
    back = c._replace(salt=c.salt + 1)
    y_grad, _ = back.inputs()

    def run() -> Sequence[Tensor]:
        y = combine(rows, c.plan(), weights)
        return y, *torch.autograd.grad(y, (rows, weights), y_grad)

    @torch.no_grad()
    def right() -> Sequence[Tensor]:
        spread, _ = back.dispatched()
        dots = (spread.float() * rows).sum(1)
        return c.combined(weighted=True), spread * weights[:, None].to(rows.dtype), dots

    return Step(2, run, right)


def balanced_layer(c: Context) -> Step:
    """An expert adds its first weights to its rows, so the results do not depend on the replicas
    that were chosen. Each row gives its block a gradient that equals the block's weights."""
    batch, (x, _) = c.batch, c.inputs()
    weights = batch.weights(batch.own_experts, c.salt, 1 + c.salt % _LONGEST_WEIGHTS, c.width)

    def run() -> Sequence[Tensor]:
        plan, own = c.buffer.plan(batch.ids, balance=True), weights.detach().requires_grad_()
        blocks, counts = torch.cat([own, replicate(own, plan)]), plan.tokens_per_expert
        added = blocks.detach()[:, 0].repeat_interleave(counts, 0, output_size=plan.num_rows)
        y = combine(dispatch(x, plan)[0] + added.to(x.dtype), plan)
        return y, *torch.autograd.grad(blocks, own, blocks.detach() * counts[:, None, None])

    def right() -> Sequence[Tensor]:
        y = torch.zeros_like(x)
        for ids in batch.ids.unbind(1):
            y += (x + batch.weights(ids, c.salt, 1, c.width)[:, 0]) * (ids[:, None] >= 0)
        return y, weights * batch.routed_rows[:, None, None]

    return Step(5, run, right)


STEPS = (
    plain_dispatch,
    fp8_dispatch,
    zero_copy_dispatch,
    quantising_dispatch,
    dispatch_with_scales,
    plain_combine,
    plain_combine,
    dispatch_and_backward,
    weighted_combine_and_backward,
)
