"""Seeded random cases."""

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from .cases import FORMS, Case

ROUTINGS = ("uniform", "repeats", "holes", "skewed", "unrouted", "expert 0", "twice")
ROW_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking would restart the ranks for every try
        suppress_health_check=list(HealthCheck),
    )


def each_rank(values):
    return st.lists(values, min_size=1, max_size=4).map(tuple)


CASES = st.builds(
    Case,
    tokens=each_rank(st.integers(0, 40) | st.integers(0, 300)),
    hidden=st.integers(1, 130) | st.integers(1, 40).map(lambda n: 8 * n) | st.just(2056),
    local_experts=st.integers(1, 9),
    top_k=each_rank(st.integers(1, 10)),
    pad_multiple=each_rank(st.sampled_from((1, 2, 7, 16, 128))),
    form=each_rank(st.sampled_from(FORMS)),
    routing=st.sampled_from(ROUTINGS),
    dtype=st.sampled_from(ROW_TYPES),
    probs_dtype=st.sampled_from((*ROW_TYPES, torch.float64)),
    weighted=st.booleans(),
    seed=st.integers(0, 2**31),
)
