"""Lengths and intervals in steps, samples and epochs."""

import math

from hypothesis import given
from hypothesis import strategies as st

from samestep.units import RunSize, StepInterval, parse_quantity


@given(st.integers(1, 500), st.integers(1, 64))
def test_an_interval_in_samples_never_drifts(samples, batch_size):
    beat = StepInterval(parse_quantity(f"{samples} samples", ("samples",), allow_zero=False), RunSize(batch_size, 1, 1))
    expected = sorted({math.ceil(k * samples / batch_size) for k in range(1, 100 * batch_size // samples + 1)})
    assert [step for step in range(101) if beat.ends_at(step)] == expected
