"""Checks a parsed request against its model and its caller, and counts its prompt."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, structs

from appliance.gateway.access import Holder
from appliance.gateway.catalog import Catalog
from appliance.gateway.dialects.base import LARGEST_INLINE, Dialect, Intake
from appliance.gateway.features import check_answer_size, check_features
from appliance.gateway.measuring import Measures, fingerprint, measure
from appliance.gateway.resolving import Target, resolve
from appliance.gateway.salting import Salts
from appliance.gateway.turns import Turns
from appliance.protocol.errors import MODEL_DISABLED, ApiError, Fault, api_error, prompt_too_long
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules
from appliance.protocol.requests import Request
from appliance.registry.counting import PromptCounter

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# A larger body is costly even to refuse, which no limit or balance would otherwise bound.
_LARGEST_WITHOUT_TURN = 2**20
_TURN_SECONDS = 10.0
_TOO_MANY_LARGE = Fault(
    "large_bodies_limit",
    "This account is sending too many bodies over 1 MiB, or counts of tokens. Try again.",
)


class Order(Struct, frozen=True, kw_only=True):
    """A request that is ready for the desk."""

    holder: Holder
    request: Request
    target: Target
    salt: str
    # With the most that its images can take.
    prompt_tokens: int
    max_tokens: int
    # What lowered `max_tokens` below the client's own value, if anything did.
    lowered_by: str | None
    prefix: bytes
    fingerprint: bytes = b""
    # Where a copy of the request goes too, unbilled.
    shadow: Target | None = None


class OrderTaker:
    def __init__(self, catalog: Catalog, master_secret: bytes, ignored: Sequence[str]) -> None:
        self.salts = Salts(master_secret)
        self._catalog = catalog
        self._rules = {kind: FieldRules(frozenset(ignored), kind) for kind in (False, True)}
        self._turns = Turns(_TURN_SECONDS, _TOO_MANY_LARGE)
        self._counters: dict[str, asyncio.Future[PromptCounter]] = {}

    def load_counters(self) -> None:
        """Starts to load the tokenizer of each model on offer, and forgets the others."""
        offer = self._catalog.offer
        folders = {offer.versions[pool.model_id].folder for pool in offer.whole.pools}
        self._counters = {folder: self._counter(folder) for folder in folders}

    def take(
        self,
        holder: Holder,
        dialect: Dialect,
        body: bytes,
        conversation_id: bytes | None,
        target: Target | None = None,
    ) -> Awaitable[Order]:
        """`target` overrules the name that the request gives."""
        intake = Intake(holder, body, self._rules[holder.tenant.lenient])
        if len(body) <= _LARGEST_WITHOUT_TURN:
            return self._take(intake, dialect, conversation_id, target)
        return self._in_turn(holder, partial(self._take, intake, dialect, conversation_id, target))

    async def count(self, holder: Holder, dialect: Dialect, body: bytes) -> int:
        """Also of a prompt that is too long to serve."""

        async def count() -> int:
            request = await dialect.read(Intake(holder, body, self._rules[holder.tenant.lenient]))
            target = resolve(self._catalog.offer, holder, request.model).targets[0]
            check_features(request, target.version.manifest, holder.tenant)
            salt = self.salts.of_request(holder, request.end_user)
            lengths, _ = await self._measure(request, target, salt)
            return sum(lengths) + _image_tokens(request, target)

        return await self._in_turn(holder, count)

    async def refit(self, order: Order, request: Request, target: Target) -> Order:
        """The same request, for another version."""
        fitted = await self._fit(order.holder, request, target)
        return structs.replace(fitted, fingerprint=fingerprint(order.fingerprint, "copy"))

    async def _in_turn(self, holder: Holder, work: Callable[[], Awaitable[Result]]) -> Result:
        async with self._turns.take(holder.tenant.id) as worked:
            began = time.monotonic()
            try:
                return await work()
            finally:
                worked.append(time.monotonic() - began)

    async def _take(
        self, intake: Intake, dialect: Dialect, conversation_id: bytes | None, only: Target | None
    ) -> Order:
        holder, request = intake.holder, await dialect.read(intake)
        if only is None:
            order = await self._order(holder, request, conversation_id)
        else:
            order = await self._fit(holder, request, only)
        # Under the group's salt, so that a body that kills engines is known whatever its split.
        secret = f"{self.salts.of_group(holder)}|{order.target.engine_name}"
        digest = await intake.work(partial(fingerprint, intake.body, secret))
        return structs.replace(order, fingerprint=digest)

    async def _order(self, holder: Holder, request: Request, named: bytes | None) -> Order:
        def conversation() -> bytes:
            name = named or (request.prompt_cache_key or "").encode()
            return b"id:" + name if name else request.opening()

        resolved = resolve(self._catalog.offer, holder, request.model, conversation)
        if resolved.model.disabled:
            raise ApiError(MODEL_DISABLED)
        if request.n > 1 and request.n > (most := self._tightest("max_n", holder, request.n)):
            raise api_error("invalid_value", f"'n' is limited to {most} here (max_n).", "n")
        refusals = []
        for target in resolved.targets:
            try:
                order = await self._fit(holder, request, target)
            except ApiError as refusal:
                refusals.append(refusal.fault)
            else:
                shadow = resolved.shadow if target.arm == "champion" else None
                return structs.replace(order, shadow=shadow) if shadow else order
        raise ApiError(refusals[0])

    async def _fit(self, holder: Holder, request: Request, target: Target) -> Order:
        """Raises when this version cannot serve the request."""
        manifest = target.version.manifest
        check_features(request, manifest, holder.tenant)
        context = self._tightest("max_context", holder, target.context_length)
        salt = self.salts.of_request(holder, request.end_user)
        lengths, prefix = await self._measure(request, target, salt)
        longest, writes = max(lengths), request.endpoint is not Endpoint.EMBED
        if longest + writes > context:
            raise prompt_too_long(longest, context, request.prompt_field)
        asked, cap = request.max_tokens or context, manifest.max_output_tokens or context
        max_tokens = min(asked, cap, context - longest) if writes else 0
        check_answer_size(request, sum(lengths), max_tokens)
        lowered = request.max_tokens is not None and max_tokens < asked
        return Order(
            holder=holder,
            request=request,
            target=target,
            salt=salt,
            prompt_tokens=sum(lengths) + min(_image_tokens(request, target), context - longest),
            max_tokens=max_tokens,
            lowered_by=("model" if max_tokens == cap else "context") if lowered else None,
            prefix=prefix,
        )

    async def _measure(self, request: Request, target: Target, salt: str) -> Measures:
        counter, secret = await self._loaded(target.version.folder), f"{salt}|{target.engine_name}"
        if request.size > LARGEST_INLINE:
            return await asyncio.to_thread(measure, counter, request, secret)
        return measure(counter, request, secret)

    def _tightest(self, limit: str, holder: Holder, otherwise: int) -> int:
        tenant: int | None = getattr(self._catalog.tenant_limits[holder.tenant.id], limit)
        return min(otherwise, tenant or otherwise, getattr(holder.key, limit) or otherwise)

    def _counter(self, folder: str) -> asyncio.Future[PromptCounter]:
        if folder not in self._counters:
            loop = asyncio.get_running_loop()
            self._counters[folder] = loop.run_in_executor(None, PromptCounter, Path(folder))
        return self._counters[folder]

    async def _loaded(self, folder: str) -> PromptCounter:
        loading = self._counter(folder)
        try:
            return loading.result() if loading.done() else await asyncio.shield(loading)
        except Exception:
            log.exception("The tokenizer in %s could not be loaded.", folder)
            self._counters.pop(folder, None)
            raise api_error("model_unavailable", "This model cannot be served just now.") from None


def _image_tokens(request: Request, target: Target) -> int:
    images = target.version.manifest.profile.images
    return request.images * images.max_tokens_each if images else 0
