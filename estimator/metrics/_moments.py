"""Joins the means and centred sums of two samples, without the cancellation of raw sums.

The arguments may be numbers or numpy arrays. The second sample is not empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def merged_spread(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """Each is a count, a mean, and the sum of squares about that mean."""
    count = first[0] + second[0]
    shift, share = second[1] - first[1], second[0] / count
    return [count, first[1] + shift * share, first[2] + second[2] + shift**2 * first[0] * share]


def merged_moments(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """Each is a count, the means of x and y, and the centred sums of xx, yy and xy."""
    count, mean_x, xx = merged_spread(*([each[0], each[1], each[3]] for each in (first, second)))
    _, mean_y, yy = merged_spread(*([each[0], each[2], each[4]] for each in (first, second)))
    shifts = (second[1] - first[1]) * (second[2] - first[2])
    xy = first[5] + second[5] + shifts * first[0] * second[0] / count
    return [count, mean_x, mean_y, xx, yy, xy]
