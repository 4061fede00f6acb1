"""The public functions: each checks its arguments, and then runs eagerly or in a compiled graph."""

from torch import Tensor

from . import _arguments as arguments
from . import _autograd
from ._autograd import waited
from ._core.dtypes import Recipe
from ._core.signature import Operation
from ._core.torch_private import is_under_compiler
from ._plan import Plan, check_plan


def dispatch(
    x: Tensor, plan: Plan, probs: Tensor | None = None, *, fp8: bool | str = False
) -> tuple[Tensor, Tensor | None]:
    """Sends each token to its experts. Collective, and differentiable in `x` and `probs`.

    Args:
        x: `[tokens, hidden]`.
        plan: From `Buffer.plan`.
        probs: Of the routing's shape, and any float type.
        fp8: Send e4m3. True has an fp32 scale for each 128 values. "blockwise" and "mxfp8" have
            Transformer Engine's scales: a power of two for each 128 values, or each 32. The rows
            still have the type of `x`, and their gradient passes straight through at full
            precision.

    Returns:
        The rows, `[plan.num_rows, hidden]`, grouped by expert and padded with zeros; and each
        row's prob, `[plan.num_rows]`, or None without `probs`.
    """
    x, probs = waited(x), waited(probs)
    _check_tokens(x, plan, probs, any_type=False)
    recipe = arguments.recipe("fp8", fp8)
    operation = Operation.DISPATCH if recipe is Recipe.NONE else Operation.DISPATCH_FP8
    if is_under_compiler():
        from . import _compiled  # only now, as it imports the compiler, which takes seconds

        return _compiled.dispatch(operation, x, plan, probs, recipe)
    return _autograd.dispatch(operation, x, plan, probs, recipe)


def dispatch_quantized(
    x: Tensor, plan: Plan, probs: Tensor | None = None, *, scales: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `dispatch`, for an FP8 GEMM. Collective, and not differentiable.

    Args:
        x: `[tokens, hidden]`. Without `scales`, it is quantised on the way.
        plan: From `Buffer.plan`.
        probs: Of the routing's shape, and any float type.
        scales: `[tokens, any width]`. With these, both are moved untouched, and may be of any type.

    Returns:
        The rows, their scales, and their probs or None. Without `scales`, the rows are
        `float8_e4m3fn` and their scales fp32, one for each 128 values: a value is `row * scale`.
    """
    x, probs, scales = waited(x), waited(probs), waited(scales)
    _check_tokens(x, plan, probs, any_type=scales is not None)
    if scales is not None:
        arguments.check_scales(scales, plan._request.tokens, plan._exchange.config)
    if is_under_compiler():
        from . import _compiled

        return _compiled.dispatch_quantized(x, plan, probs, scales)
    return _autograd.dispatch_quantized(x, plan, probs, scales)


def combine(
    rows: Tensor, plan: Plan, weights: Tensor | None = None, *, fp8_backward: bool | str = False
) -> Tensor:
    """Sums each token's rows. Collective, and differentiable in `rows` and `weights`.

    Args:
        rows: `[plan.num_rows, hidden]`. Padding and unused rows are never read.
        plan: The one that the rows were dispatched with.
        weights: `[plan.num_rows]`, a factor for each row.
        fp8_backward: Send the gradient of the result as e4m3. It takes the same values as `fp8` in
            `dispatch`, and changes nothing in the forward pass.

    Returns:
        `[tokens, hidden]`, summed in fp32 in a fixed order. A token with no expert gets zeros.
    """
    rows, weights = waited(rows), waited(weights)
    _check_rows(rows, plan, "weights", weights)
    recipe = arguments.recipe("fp8_backward", fp8_backward)
    if is_under_compiler():
        from . import _compiled

        return _compiled.combine(rows, plan, weights, recipe)
    return _autograd.combine(rows, plan, weights, recipe)


def combine_with_probs(rows: Tensor, plan: Plan, row_probs: Tensor) -> tuple[Tensor, Tensor]:
    """The backward pass of `dispatch`, for code that has its own. Collective; not differentiable.

    Args:
        rows: `[plan.num_rows, hidden]`. Padding and unused rows are never read.
        plan: The one that the rows were dispatched with.
        row_probs: `[plan.num_rows]`. They weigh nothing, and return to their routes bit for bit.

    Returns:
        The plain sum of each token's rows; and the probs in the routing's shape, with zeros where
        there is no route.
    """
    rows, row_probs = waited(rows), waited(row_probs)
    _check_rows(rows, plan, "row_probs", row_probs)
    if row_probs is None:
        raise TypeError("row_probs must be a tensor, not None. Without probs, call combine().")
    if is_under_compiler():
        from . import _compiled

        return _compiled.combine_with_probs(rows, plan, row_probs)
    return _autograd.combine_with_probs(rows, plan, row_probs)


def _check_rows(rows: Tensor, plan: Plan, name: str, scalars: Tensor | None) -> None:
    check_plan(plan)
    config, num_rows = plan._exchange.config, plan._num_rows
    arguments.check_matrix("rows", rows, num_rows, "rows", config)
    if scalars is not None:
        arguments.check_row_scalars(name, scalars, num_rows, config)


def _check_tokens(x: Tensor, plan: Plan, probs: Tensor | None, *, any_type: bool) -> None:
    check_plan(plan)
    config, request = plan._exchange.config, plan._request
    arguments.check_matrix("x", x, request.tokens, "tokens", config, any_type=any_type)
    if probs is not None:
        arguments.check_probs(probs, (request.tokens, request.columns), config)
