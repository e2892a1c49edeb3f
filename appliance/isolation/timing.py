"""What an engine's samples show: can a count, or a stopwatch, tell what another group has sent?"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Literal

from appliance.isolation.health import Proof
from appliance.isolation.runs import Measured

Outcome = Literal["passed", "inconclusive", "failed"]

LEAST_CONTROL = 0.9
# Across groups the AUC must be this near 0.5. With 100 samples a side, that is 3.7 standard errors.
MOST_DRIFT = 0.15
ENOUGH_SAMPLES = 100
_STANDARD_ERRORS = 3.6


def auc(repeated: Sequence[float], fresh: Sequence[float]) -> float | None:
    """The chance that a repeated prompt is answered sooner than a new one. A tie counts half."""
    if not (repeated and fresh):
        return None
    ordered = sorted(fresh)
    below = sum(bisect_left(ordered, time) + bisect_right(ordered, time) for time in repeated) / 2
    return 1 - below / (len(repeated) * len(fresh))


def judge(measured: Measured, proof: Proof | None) -> tuple[Outcome, str]:
    fresh, same, cross = measured.fresh, measured.same, measured.cross
    if hit := sum(map(bool, cross.cached_tokens + fresh.cached_tokens)):
        return "failed", f"{hit} requests hit what another group had cached."
    if measured.trouble:
        return "failed", f"It could not be measured: {measured.trouble}."
    count = len(cross.first_token_ms)
    control = auc(same.first_token_ms, fresh.first_token_ms)
    across = auc(cross.first_token_ms, fresh.first_token_ms)
    assert control is not None
    assert across is not None
    # Mann and Whitney's, where there is no difference.
    chance = _STANDARD_ERRORS * math.sqrt((2 * count + 1) / (12 * count**2))
    if abs(across - 0.5) > max(MOST_DRIFT, chance):
        return "failed", f"Timing tells another group's prompt from a new one (AUC {across:.2f})."
    counted = "No request hit another group's cache"
    if proof == "no_cache":
        return "passed", f"{counted}: its prefix cache is off."
    if not any(same.cached_tokens):
        return "inconclusive", f"{counted}, but none hit its own either."
    if count < ENOUGH_SAMPLES:
        return "inconclusive", f"{counted}. Timing needs {ENOUGH_SAMPLES} samples, not {count}."
    if control < LEAST_CONTROL:
        return "inconclusive", (
            f"{counted}. Timing barely shows a hit even within a group (AUC {control:.2f}), so it "
            "says little across groups. Longer prompts or a quieter box would."
        )
    return "passed", f"{counted}, and timing shows a hit only within a group."
