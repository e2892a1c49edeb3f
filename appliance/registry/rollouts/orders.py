"""What an operator can ask of a rollout, as the admin API takes it."""

from msgspec import Struct


class _Order(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    # NAME, or NAME@VERSION where a version is meant.
    model: str


class Start(_Order, frozen=True, kw_only=True):
    """None takes the value from the settings."""

    steps: tuple[float, ...] | None = None
    hold_seconds: float | None = None
    samples: int | None = None
    warm_seconds: float | None = None
    shadow_percent: float = 0
    manual: bool = False
    replace: bool = False
    allow: tuple[str, ...] = ()


class Move(_Order, frozen=True, kw_only=True):
    # Why it goes on without a verdict.
    force: str | None = None
    # The step that whoever asks was looking at.
    from_step: int | None = None


class Abort(_Order, frozen=True, kw_only=True):
    reason: str | None = None


class TenantChoice(_Order, frozen=True, kw_only=True):
    tenant: str
