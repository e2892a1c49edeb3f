"""The controller's calls to an engine that makes embeddings."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import structs

from appliance.fleet.engine_client import Choice, EngineClient, Metrics, NoAnswer
from appliance.fleet.pool_rows import Pool
from appliance.registry.manifest import Profile

EMBEDDINGS = "/v1/embeddings"


class _Vector(msgspec.Struct):
    embedding: list[float]


class _Usage(msgspec.Struct):
    prompt_tokens: int


class Embedded(msgspec.Struct):
    data: list[_Vector]
    usage: _Usage


def client_for(address: str, pool: Pool) -> EngineClient:
    if pool.manifest.task == "embedding":
        return EmbeddingClient(address, pool.model, pool.profile)
    return EngineClient(address, pool.model)


def tokens_at_once(profile: Profile) -> int:
    """Stands for the KV cache of an encoder, which has none: its slots must fill before this."""
    return 2 * profile.max_sequences * profile.context_length


class EmbeddingClient(EngineClient):
    """Warm-up and health probes ask for a generation, and here get the work that it can do."""

    def __init__(self, address: str, model: str, profile: Profile) -> None:
        super().__init__(address, model)
        self._profile = profile

    async def metrics(self, seconds: float) -> Metrics:
        found = await super().metrics(seconds)
        return structs.replace(found, kv_tokens=found.kv_tokens or tokens_at_once(self._profile))

    async def generate(self, prompt: str | Sequence[int], tokens: int, **fields: Any) -> Choice:
        body = await self._call("POST", EMBEDDINGS, None, self._own_request(input=prompt))
        try:
            [only] = msgspec.json.decode(body, type=Embedded).data
        except (msgspec.MsgspecError, ValueError) as error:
            raise NoAnswer("its answer was malformed") from error
        if not any(only.embedding):
            raise NoAnswer("its embedding was empty")
        return Choice("", vector=only.embedding)
