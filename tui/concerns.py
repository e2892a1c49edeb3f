"""Alerts and present troubles as one list, and the verdict that follows from it. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from appliance.client.shapes import Alert, Pulse
from tui.colours import BAD, GOOD, WARN


@dataclass(frozen=True)
class Concern:
    grave: bool
    subject: str
    text: str
    pool: str | None = None
    alert: Alert | None = None

    @property
    def key(self) -> object:
        return self.alert.id if self.alert else (self.subject, self.grave)

    @property
    def colour(self) -> str:
        return BAD if self.grave else WARN

    @property
    def level(self) -> str:
        if self.alert:
            return self.alert.urgency
        return "fault" if self.grave else "warning"

    @property
    def is_silenced(self) -> bool:
        return bool(self.alert and self.alert.silenced_until)

    @property
    def pane(self) -> str | None:
        """Where it can be put right."""
        return "gpus" if self.subject.startswith("gpu") else "pools" if self.pool else None


def find_concerns(pulse: Pulse, alerts: Sequence[Alert] | None) -> list[Concern]:
    """The most urgent first. `alerts` is None when they could not be read."""
    by_index = {f"gpu {trouble.gpu}": trouble.subject for trouble in pulse.troubles if trouble.gpu}
    firing = [
        Concern(a.urgency == "page", by_index.get(a.subject, a.subject), a.summary, a.pool, a)
        for a in alerts or ()
    ]
    present = [
        Concern(trouble.grave, trouble.subject, trouble.text, trouble.pool)
        for trouble in pulse.troubles
        if not any(c.subject == trouble.subject and c.grave >= trouble.grave for c in firing)
    ]
    if alerts is None:
        present.append(Concern(False, "alerts", "They cannot be read, so some may be firing."))
    return sorted([*firing, *present], key=lambda c: (c.is_silenced, not c.grave))


def verdict(concerns: Sequence[Concern]) -> tuple[str, str]:
    """A word and its colour. Silencing an alert does not make the box healthy."""
    if any(concern.grave for concern in concerns):
        return "TROUBLE", BAD
    return ("WARNING", WARN) if concerns else ("HEALTHY", GOOD)
