"""What workers and the desk say to each other. None of it is content."""

from msgspec import Struct

from appliance.admission.limiter import Allowance
from appliance.admission.scheduler import Failure
from appliance.billing.charges import Charge, Ending
from appliance.gateway.catalog import CatalogUpdate
from appliance.protocol.errors import Fault
from appliance.protocol.meter import Counts


class _Message(Struct, frozen=True, array_like=True, tag=True, gc=False):
    pass


class Admit(_Message, frozen=True, kw_only=True):
    """Answered by `Dispatched` or `Refused`."""

    id: str
    key_id: str
    # The version, and why that one.
    model_id: int
    arm: str = "champion"
    rollout_id: int | None = None
    adapter_id: int | None = None
    endpoint: str
    streamed: bool
    prompt_tokens: int
    # Prompts times `n`.
    sequences: int
    max_tokens: int
    prefix: bytes
    fingerprint: bytes
    # What is left of the request's total deadline.
    seconds_left: float
    batch_id: str | None = None
    # Set by the canary, whose request goes to this engine at once or is refused.
    engine_id: int | None = None
    traceparent: str | None = None

    @property
    def is_billed(self) -> bool:
        return self.arm != "shadow" and self.arm != "canary"


class Retry(_Message, frozen=True):
    """The engine failed before the first token. Answered like `Admit`."""

    id: str
    failure: Failure


class Report(_Message, frozen=True):
    """Once a second: the counts that have changed."""

    progress: list[tuple[str, Counts]]


class Refusals(_Message, frozen=True):
    """Once a second: those that a worker made itself."""

    # Tenant, code and how many.
    counts: list[tuple[int, str, int]]
    # Request, tenant and code, of a few.
    samples: list[tuple[str, int, str]] = []
    unknown_fields: dict[str, int] = {}


class Finish(_Message, frozen=True):
    """Answered by `Settled`. `counts` is None when the request reached no engine."""

    id: str
    ending: Ending
    counts: Counts | None
    failure: Failure | None = None


class Dispatched(_Message, frozen=True, kw_only=True):
    id: str
    address: str
    priority: int
    max_tokens: int
    lowered_by: str | None
    allowance: Allowance


class Refused(_Message, frozen=True):
    """The desk is done with the request."""

    id: str
    fault: Fault
    allowance: Allowance | None = None


class Settled(_Message, frozen=True):
    id: str
    charge: Charge


class Cut(_Message, frozen=True):
    """End this request now, and finish it as usual."""

    id: str
    fault: Fault


class Barred(_Message, frozen=True):
    """For this long, refuse the tenant, or just this key, without asking."""

    tenant_id: int
    key_id: str | None
    seconds: float
    fault: Fault
    allowance: Allowance


class Unbarred(_Message, frozen=True):
    tenant_id: int


class Retiring(_Message, frozen=True):
    """This desk will admit no more, so stop the work that another gateway can take up."""


ToDesk = Admit | Retry | Report | Refusals | Finish
ToWorker = Dispatched | Refused | Settled | Cut | Barred | Unbarred | Retiring | CatalogUpdate
