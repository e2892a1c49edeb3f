"""Who the demo's tenants are, and what happens in its month. All of it is invented.

The history is a scale model, so that it is made in seconds: its engines have 2 slots where the
live ones have 64, and a GPU-hour costs as much less. Shares, times and margins keep their size.
"""

import math
from dataclasses import dataclass

from appliance.billing.money import NANO
from appliance.clock import DAY, HOUR, MINUTE, Micros
from appliance.simulator.models import CHAT, EMBED, VISION
from appliance.tenants.tenants import Tier

DAYS = 30
GPUS = 8
SCALE = 32
SLOTS = 2
GPU_HOUR_NANO = 240 * NANO // 100 // SCALE
OLD_VERSION, NEW_VERSION = "v1", "v2"
# Days after the history's start.
PRICE_CUT_DAY, NEW_VERSION_DAY, FAULT_DAY = 11, 18, 24
FAULT_LASTS = 150 * MINUTE


@dataclass(frozen=True)
class Habit:
    """How a tenant uses one model. Token counts are medians."""

    model: str
    # On a working day at the start.
    requests_a_day: float
    prompt_tokens: int
    output_tokens: int
    # Of a prompt, where its prefix is still cached.
    shared_prefix: float = 0.0


@dataclass(frozen=True)
class Company:
    name: str
    habits: tuple[Habit, ...]
    tier: Tier = "shared"
    # The factor by which its traffic changes in the month.
    growth: float = 1.0
    # In UTC. None: a machine, which works at all hours alike.
    busiest_hour: float | None = 15
    weekend: float = 0.4
    joins_on_day: int = 0
    leaves_early: float = 0.012
    rpm: int | None = None
    # The share of its hours in which it runs into that limit.
    hammers: float = 0.0
    # In currency units. With no `top_up` it pays once, and has two days' worth left at the end.
    top_up: int | None = 100
    monthly_fee: int = 0

    def rate(self, start: Micros, at: Micros) -> float:
        """Its traffic at a time, where 1 is the mean of a working day at the start."""
        days = (at - start) / DAY
        if days < self.joins_on_day:
            return 0.0
        rhythm = 1.0
        if self.busiest_hour is not None:
            rhythm += 0.8 * math.cos((at % DAY / HOUR - self.busiest_hour) / 24 * math.tau)
        is_weekend = (at // DAY + 3) % 7 >= 5
        return rhythm * math.pow(self.growth, days / DAYS) * (self.weekend if is_weekend else 1)


ABUSIVE, RUNNING_LOW = "grabbit-scrapers", "teacup-tutors"
COMPANIES = (
    Company(
        "codewombat",
        (Habit(CHAT, 380, 15_000, 2600, 0.92), Habit(EMBED, 60, 3000, 0)),
        tier="reserved",
        growth=1.7,
        monthly_fee=40,
        top_up=250,
    ),
    Company(
        "helpful-heron",
        (Habit(CHAT, 260, 3500, 500, 0.8), Habit(VISION, 30, 2200, 300, 0.3)),
        growth=1.15,
        busiest_hour=13,
        weekend=0.7,
        rpm=600,
        hammers=0.01,
    ),
    Company(
        "ponderworks",
        (Habit(CHAT, 90, 5000, 4200, 0.45),),
        growth=2.8,
        busiest_hour=17,
    ),
    Company(
        "paperclip-owl",
        (Habit(VISION, 150, 6000, 650, 0.15), Habit(EMBED, 170, 4500, 0)),
        growth=0.65,
        busiest_hour=10,
        weekend=0.15,
    ),
    Company(
        RUNNING_LOW,
        (Habit(CHAT, 100, 2500, 1300, 0.65),),
        growth=1.3,
        busiest_hour=19,
        weekend=1.1,
        top_up=None,
    ),
    Company(
        ABUSIVE,
        (Habit(CHAT, 260, 9000, 500),),
        busiest_hour=None,
        weekend=1,
        joins_on_day=21,
        leaves_early=0.38,
        rpm=60,
        hammers=0.6,
        top_up=50,
    ),
)
