"""The self-test: bursts of random operations, with every rank late at random moments.

A burst's inputs are made before it and its results checked after it. So nothing lies between one
operation and the next that could hide a missing wait.
"""

import functools
import math
import random
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ... import Buffer, HybridEPError
from ..._core.torch_private import spin_gpu
from .batch import MOST_TOP_K, Batch, make_patterns
from .steps import STEPS, Context, balanced_layer

_STEPS_A_BURST = 12
_LIVE_PLANS = 3
_MOST_GROWTH = 2  # times the tokens that the buffer was built for
_LONGEST_DELAY_SECONDS = 0.003
_MOVER_DELAYS_NS = (0, 0, 20_000, 300_000)
_LARGEST_CHUNK_BITS = 22
_CYCLES_A_SECOND = 1.5e9


class WrongResult(HybridEPError):
    """On every rank, whichever saw it."""


class Stress:
    def __init__(self, buffer: Buffer, seed: int) -> None:
        self.operations = 0
        self._buffer = buffer
        self._rendezvous = buffer._exchange.rendezvous
        self._draw = random.Random(seed)  # the same on every rank
        self._own = own = random.Random(f"{seed}/{self._rendezvous.rank}")
        self._delay = delay = functools.partial(_delay, own, buffer.device)
        self._patterns = make_patterns(buffer)
        self._kinds = (*STEPS, balanced_layer) if buffer.spare_experts else STEPS
        self._plans: deque[tuple[Batch, Callable[[], Any]]] = deque(maxlen=_LIVE_PLANS)
        # Inside each operation too, where a fast peer could overwrite a window or read it too soon.
        self._movers = buffer._exchange.backend.movers
        # The collector cannot see through the extension, so this must not hold `self`.
        self._movers.before_step = lambda _: delay()

    def burst(self, stop: bool = False) -> bool:
        """Collective. Returns whether any rank wants to stop."""
        draw, buffer = self._draw, self._buffer
        if draw.random() < 0.15:
            buffer.suspend()
            buffer.resume()
            self.operations += 2
        if draw.random() < 0.1:
            buffer.report()
            self.operations += 1
        # From a signal for each slice of the tokens, to one for them all.
        chunk_bytes = 2 ** draw.randint(0, _LARGEST_CHUNK_BITS)
        self._movers.stress(chunk_bytes, *self._own.choices(_MOVER_DELAYS_NS, k=2))
        kinds = draw.choices(self._kinds, k=_STEPS_A_BURST)
        steps = [kind(self._context()) for kind in kinds]
        results = []
        for step in steps:
            self._delay()
            results.append(step.run())
        buffer.check()

        problem = None
        for kind, step, found in zip(kinds, steps, results, strict=True):
            self.operations += step.operations
            pairs = zip(found, step.right(), strict=True)
            if not all(ours is not None and torch.equal(ours, right) for ours, right in pairs):
                name, rank = kind.__name__.replace("_", " "), self._rendezvous.name
                problem = problem or f"{rank}, {name}, near operation {self.operations:,}"
        group = self._rendezvous.all_gather([problem, stop], "the self-test")
        if problems := [problem for problem, _ in group if problem]:
            raise WrongResult(
                f"wrong results on {len(problems)} of {len(group)} ranks; first: {problems[0]}"
            )
        return any(stop for _, stop in group)

    def _context(self) -> Context:
        draw, buffer, rank = self._draw, self._buffer, self._rendezvous.rank
        if not self._plans or draw.random() < 0.25:
            static = draw.random() < 0.4
            most = buffer.max_tokens * (1 if static else _MOST_GROWTH)
            tokens = draw.choice(
                (draw.randint(1, most), round(math.exp(draw.uniform(0, math.log(most)))))
            )
            top_k = draw.randint(1, buffer.top_k if static else MOST_TOP_K)
            if top_k == buffer.num_experts > buffer.top_k:
                top_k -= 1  # a few tokens' ids could all be 0 or 1, and be refused as a map
            batch = Batch(draw, buffer, rank, self._patterns, tokens, top_k, static)
            make = functools.partial(buffer.plan, batch.ids, **batch.options)
            self._plans.append((batch, functools.cache(make)))
            self.operations += 1
        hidden = buffer.hidden_size
        width = draw.choice(
            (hidden, hidden, 8 * draw.randint(1, hidden // 8), draw.randint(1, hidden))
        )
        return Context(buffer, *draw.choice(self._plans), draw.getrandbits(20), width)


def _delay(own: random.Random, device: torch.device) -> None:
    if own.random() < 0.8:
        return
    # From a few microseconds, which a missing fence needs, to more than a transfer takes.
    seconds = _LONGEST_DELAY_SECONDS * 1000 ** -own.random()
    if device.type == "cuda" and own.random() < 0.7:
        spin_gpu(int(seconds * _CYCLES_A_SECOND))
    else:
        time.sleep(seconds)
