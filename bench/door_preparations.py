"""Gives a route or a command the thing that it acts on, and a new one once that is used up."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from appliance.errors import TokenboothError
from appliance.registry.adapters.files import keep_copy
from appliance.registry.simulated_versions import simulated_version
from tests.support import batching
from tests.support.adapter_files import write_adapter
from tests.support.door_box import MODEL, Furniture, Known
from tests.support.door_inputs import Call
from tests.support.door_trial import Trial
from tests.support.waiting import wait_for

# The fields by which a call names a thing.
Fields = dict[str, Any]
_OUTDATED_ENGINES = """
    SELECT 1 FROM engines JOIN pools ON pools.id = pool_id
    WHERE pools.name = ? AND state = 'ready' AND engines.generation != pools.generation"""


class Preparer:
    """Each public method makes one thing, yields its fields, and then clears up after it."""

    def __init__(self, furniture: Furniture, folder: Path) -> None:
        self.furniture, self._box, self._folder = furniture, furniture.box, folder
        self._numbers = itertools.count()
        self._tenants_client = furniture.tenant.openai()
        self._proposer = self._box.admin("POST", "/operators", {"name": "ours", "role": "billing"})
        self._takes_adapters = False

    def unfinished_batch(self) -> Iterator[Fields]:
        with self._engines_held():
            batch = batching.submit(self._tenants_client, batching.numbered(2))
            yield {"batch_id": batch.id}
        batching.ended(self._box, self._tenants_client, batch)

    def running_request(self) -> Iterator[Fields]:
        with self._engines_held(), self.furniture.tenant.stream() as answer:
            request_id = answer.raise_for_status().headers["x-request-id"]
            running = "SELECT 1 FROM open_requests WHERE id = ?"
            wait_for(lambda: self._box.query(running, request_id), "the request to be listed")
            yield {"request_id": request_id}

    def settled_charge(self) -> Iterator[Fields]:
        request_id = self.furniture.tenant.chat().raise_for_status().headers["x-request-id"]
        self._box.wait_until_settled()
        yield {"request_id": request_id}

    def arrears(self) -> Iterator[Fields]:
        tenant = self._new_tenant()
        self._box.admin("POST", f"/tenants/{tenant}/fees", {"amount_nano": 10**9})
        [owed] = self._box.admin("GET", f"/tenants/{tenant}/arrears")
        yield {"name": tenant, "charge": owed["charge"]}

    def price_proposed_by_another(self) -> Iterator[Fields]:
        rise = {"model": MODEL, "tenant": self._new_tenant(), "output_nano": 10**13}
        headers = {"authorization": f"Bearer {self._proposer['token']}"}
        with closing(self.furniture.admin_client()) as http:
            proposed = http.post("/prices", json=rise, headers=headers).raise_for_status()
        yield {"price_id": proposed.json()["id"]}

    def dedicated_pool(self) -> Iterator[Fields]:
        tenant = self._new_tenant()
        self._box.admin("POST", "/pools", {"model": MODEL, "tenant": tenant, "min_replicas": 0})
        yield {"name": f"{MODEL}:{tenant}"}

    def reserved_tenant(self) -> Iterator[Fields]:
        yield {"name": self._new_tenant(tier="reserved")}

    def monthly_fee(self) -> Iterator[Fields]:
        self._box.cli("fee", "set", tenant := self._new_tenant(tier="reserved"), "1")
        yield {"tenant": tenant}

    def tenants_price(self) -> Iterator[Fields]:
        whose = {"model": MODEL, "tenant": self._new_tenant()}
        self._box.admin("POST", "/prices", whose | {"output_nano": 4 * 10**9})
        yield whose

    def operator(self) -> Iterator[Fields]:
        self._box.admin("POST", "/operators", {"name": (name := self._name()), "role": "billing"})
        yield {"name": name}

    def alert_route(self) -> Iterator[Fields]:
        name = self._name()
        self._box.admin("POST", f"/alert-routes/{name}", {"url": self.furniture.pins["url"]})
        yield {"name": name}

    def backup(self) -> Iterator[Fields]:
        path, passphrase = self._folder / f"{self._name()}.tar.gz", self._folder / self._name()
        passphrase.write_text("correct horse battery staple")
        self._box.cli("backup", path, "--passphrase-file", passphrase)
        yield {"file": str(path), "passphrase_file": str(passphrase)}

    def staged_version(self) -> Iterator[Fields]:
        yield {"model": self._staged_version()}

    def live_version(self) -> Iterator[Fields]:
        yield {"model": self._new_version()}

    def rollout(self) -> Iterator[Fields]:
        challenger = self._new_version()
        self._box.admin("POST", "/rollouts", {"model": challenger, "manual": True})
        yield {"model": challenger, "tenant": self._new_tenant()}
        # A command may have ended it.
        with suppress(TokenboothError):
            self._box.admin("POST", "/rollout/abort", {"model": MODEL})

    def adapter_folder(self) -> Iterator[Fields]:
        self._allow_adapters()
        tenant = self._new_tenant()
        # A digest of its own, since the files of a removed adapter are deleted a moment later.
        source = write_adapter(self._folder / tenant, MODEL, width=16, made_for=tenant)
        yield {"tenant": tenant, "name": "ours", "model": MODEL, "folder": str(source)}
        for added in self._box.admin("GET", "/adapters"):
            self._box.admin("DELETE", f"/adapters/{added['tenant']}/{added['name']}")

    def adapter_files(self) -> Iterator[Fields]:
        with contextmanager(self.adapter_folder)() as fields:
            digest = keep_copy(self._box.home, Path(fields.pop("folder")))
            yield fields | {"digest": digest}

    def loaded_adapter(self) -> Iterator[Fields]:
        with contextmanager(self.adapter_files)() as fields:
            added = self._box.admin("POST", "/adapters", fields)
            loaded = "SELECT 1 FROM engine_adapters WHERE adapter_id = ?"
            wait_for(lambda: self._box.query(loaded, added["id"]), "an engine to load the adapter")
            yield fields

    @contextmanager
    def _engines_held(self) -> Iterator[None]:
        self._box.inject(pause_after_tokens=1)
        try:
            yield
        finally:
            self._box.inject(pause_after_tokens=None)

    def _name(self) -> str:
        return f"prepared-{next(self._numbers)}"

    def _new_tenant(self, **terms: str) -> str:
        self._box.admin("POST", "/tenants", {"name": (name := self._name()), **terms})
        return name

    def _staged_version(self) -> str:
        version = self._name()
        new = simulated_version(self._box.home, MODEL, version)
        self._box.admin("POST", "/models", msgspec.to_builtins(new))
        return f"{MODEL}@{version}"

    def _new_version(self) -> str:
        label = self._staged_version()
        self._box.admin("POST", "/gate/override", {"model": label, "reason": "a trial"})
        return label

    def _allow_adapters(self) -> None:
        if self._takes_adapters:
            return
        self._box.cli("pool", "set", MODEL, "--profile", "lora=true", "--allow-downtime")
        wait_for(
            lambda: not self._box.query(_OUTDATED_ENGINES, MODEL) and self._box.engines(),
            "engines that take adapters",
            120,
        )
        self._takes_adapters = True


PREPARATIONS: dict[str, Callable[[Preparer], Iterator[Fields]]] = {
    "POST /v1/batches/{batch_id}/cancel": Preparer.unfinished_batch,
    "POST /batches/{batch_id}/cancel": Preparer.unfinished_batch,
    "POST /requests/{request_id}/cancel": Preparer.running_request,
    "POST /refunds": Preparer.settled_charge,
    "POST /tenants/{name}/write-offs": Preparer.arrears,
    "POST /prices/{price_id}/approve": Preparer.price_proposed_by_another,
    "DELETE /pool": Preparer.dedicated_pool,
    "POST /model/retire": Preparer.live_version,
    "POST /rollout/allow": Preparer.rollout,
    "POST /adapters": Preparer.adapter_files,
    "DELETE /adapters/{tenant}/{name}": Preparer.loaded_adapter,
}
# An accepted call leaves these things as good as they were.
_LASTING = {"POST /rollout/allow"}
# Calls are drawn before any is sent, so they hold this where they will name the thing.
_PLACEHOLDER = "<prepared>"


class PreparedTrial(Trial):  # type: ignore[misc]
    """For the routes in `PREPARATIONS`."""

    def __init__(self, preparer: Preparer, door: str) -> None:
        super().__init__(preparer.furniture, door)
        self._preparer = preparer
        self._clearing_up = ExitStack()
        self._fields: Fields = {}
        # Whether each call was accepted.
        self.by_route: dict[str, list[bool]] = defaultdict(list)

    def _try(self, operation: Any, draws: int, most_odd: int | None, seed: int) -> None:
        route = operation.label
        with self._clearing_up:
            self._prepare(route)
            known = Known(dict.fromkeys(self._fields, _PLACEHOLDER))
            for call in self._calls(operation, known, draws, most_odd, seed):
                accepted = self.send(self._filled(call))
                self.by_route[route].append(accepted)
                if accepted and self._is_admin:
                    self._read("/screens/overview", after=call)
                if accepted and route not in _LASTING:
                    self._prepare(route)

    def _prepare(self, route: str) -> None:
        self._clearing_up.close()
        thing = contextmanager(PREPARATIONS[route])(self._preparer)
        self._fields = self._clearing_up.enter_context(thing)

    def _filled(self, call: Call) -> Call:
        def filled(part: Any) -> Any:
            if not isinstance(part, dict):
                return part
            return part | {n: v for n, v in self._fields.items() if part.get(n) == _PLACEHOLDER}

        return call._replace(
            path=filled(call.path), query=filled(call.query), body=filled(call.body)
        )
