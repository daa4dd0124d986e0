"""Decides, in pure functions, when to retry a failed last save: one on a notice, or at the end of training.

``spare`` is the seconds from the failed try until the last moment at which a save still fits in the grace period. It is
infinity if there is no deadline.
"""

import math

MOST_FAILURES = 3
# After the first and each later failure in a row: long enough for a passing fault to pass.
RETRY_SECONDS = (5.0, 30.0)

# A short grace is spread over the tries, and some is left to put the outcome on record.
_SHARES_OF_SPARE = (1 / 3, 3 / 4)


def pause_after(failures: int, spare: float) -> float:
    stage = min(failures, len(RETRY_SECONDS)) - 1
    return max(0.0, min(RETRY_SECONDS[stage], _SHARES_OF_SPARE[stage] * spare))


def is_worth_another_try(failures: int, spare: float) -> bool:
    """Tell whether to retry a failed save.

    After ``MOST_FAILURES`` failures, it is retried only during a grace period that still has room for the longest pause
    between tries.
    """
    return failures < MOST_FAILURES or 0 < RETRY_SECONDS[-1] < _SHARES_OF_SPARE[-1] * spare < math.inf
