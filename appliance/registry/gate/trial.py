"""What a check of a running engine is handed."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from appliance.fleet.gpu_facts import Gpu
from appliance.fleet.pool_rows import Device
from appliance.registry.counting import PromptCounter, TemplateRefused
from appliance.registry.gate.probe import Probe, from_user
from appliance.registry.gate.report import Results
from appliance.registry.gate.tuning import GateSettings
from appliance.registry.manifest import Manifest, Profile


@dataclass(frozen=True)
class Reference:
    label: str
    # None while it has no ready engine.
    probe: Probe | None


@dataclass(frozen=True, kw_only=True)
class Trial:
    manifest: Manifest
    profile: Profile
    folder: Path
    device: Device
    # The first of the engine's GPUs, which are all alike. None on the CPU.
    gpu: Gpu | None
    probe: Probe
    counter: PromptCounter
    settings: GateSettings
    reference: Reference | None
    # For the figures that go into the report.
    results: Results
    # Gets a line of progress.
    tell: Callable[[str], None]

    @property
    def can_chat(self) -> bool:
        try:
            self.counter.chat(from_user("Hello."))
        except TemplateRefused:
            return False
        return True

    def thinking(self, wanted: bool) -> dict[str, dict[str, bool]]:
        """The request's fields that switch it, where the template has a switch."""
        switched = "enable_thinking" in self.manifest.chat_template_kwargs
        return {"chat_template_kwargs": {"enable_thinking": wanted}} if switched else {}


def total(metrics: str, name: str) -> float | None:
    """Of one of vLLM's metrics, over its labels. None when there is no such metric."""
    values = re.findall(rf"^vllm:{name}\{{.*\}} ([\d.e+-]+)$", metrics, re.MULTILINE)
    return sum(map(float, values)) if values else None


def cache_fact(metrics: str, label: str) -> int | None:
    found = re.search(rf'^vllm:cache_config_info\{{.*\b{label}="(\d+)"', metrics, re.MULTILINE)
    return int(found[1]) if found else None
