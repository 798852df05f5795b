"""Summaries of histograms."""

import bisect
import itertools
from collections.abc import Mapping

QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


def summarize(buckets: Mapping[float, int], total: float) -> dict[str, float | None]:
    """The mean and the `QUANTILES`, all None if nothing was counted.

    `buckets` maps lower bounds to counts, and `total` is the sum of what they count.
    """
    bounds = sorted(bound for bound, count in buckets.items() if count)
    if not bounds:
        return dict.fromkeys(("mean", *QUANTILES))
    seen = list(itertools.accumulate(buckets[bound] for bound in bounds))
    summary: dict[str, float | None] = {"mean": total / seen[-1]}
    for name, fraction in QUANTILES.items():
        summary[name] = bounds[bisect.bisect_left(seen, fraction * seen[-1])]
    return summary
