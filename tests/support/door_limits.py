"""The limits on input that the manual states, each with a call of any size."""

import gzip
import itertools
import json
import re
from collections.abc import Callable
from datetime import date, timedelta
from typing import NamedTuple

from tests.support import batching
from tests.support.door_box import MODEL

KIB, MIB, NANO = 2**10, 2**20, 10**9
HI = {"role": "user", "content": "Hi."}
CHAT, TEXT, EMBED = batching.CHAT, "/v1/completions", "/v1/embeddings"
_numbers = itertools.count()


class Limit(NamedTuple):
    name: str
    most: int
    far: int
    # What the refusal says.
    refusal: str
    # The call of a size, given the box.
    call: Callable

    def try_on(self, furniture, size):
        """The refusal, or None. What only the model refuses was within the limit."""
        answer = self.call(furniture, size)
        assert not answer.is_server_error, answer.text
        passed = answer.is_success or re.search(
            "context_length_exceeded|engine_refused", answer.text
        )
        return None if passed else answer.text


def _compact(body):
    return json.dumps(body, separators=(",", ":")).encode()


def _post(path, fields_of):
    """A string among the fields that begins with `raw:` is sent as the JSON that follows."""
    usual = {
        CHAT: {"model": MODEL, "messages": [HI], "max_tokens": 1},
        TEXT: {"model": MODEL, "prompt": "Hi.", "max_tokens": 1},
        EMBED: {"model": "sim-embed"},
        "/v1/responses": {"model": MODEL, "input": "Hi.", "max_output_tokens": 16},
    }.get(path, {})

    def call(furniture, size):
        fields = usual | fields_of(size)
        content = _compact(fields)
        for raw in (v for v in fields.values() if isinstance(v, str) and v.startswith("raw:")):
            content = content.replace(_compact(raw), raw.removeprefix("raw:").encode())
        return furniture.box.http.post(path, content=content, headers=furniture.tenant.headers)

    return call


def _admin(path, body_of):
    def call(furniture, size):
        with furniture.admin_client() as http:
            return http.post(path.format(tenant=furniture.other.name), json=body_of(size))

    return call


def _of_bytes(make, size):
    """What `make` makes of just so much filling that its JSON has `size` bytes."""
    return make("x" * (size - len(_compact(make("")))))


def _tool(description="", name="f"):
    return {"type": "function", "function": {"name": name, "description": description}}


def _schema(filling):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": {"title": filling}}}


def _packed_body(furniture, size):
    body = _compact({"model": MODEL, "messages": [HI], "max_tokens": 1}).ljust(size)
    headers = furniture.tenant.headers | {"content-encoding": "gzip"}
    return furniture.box.http.post(CHAT, content=gzip.compress(body, 1), headers=headers)


def _usage(furniture, days):
    end = date(2031, 1, 1)
    return furniture.tenant.get("/v1/usage", start=str(end - timedelta(days - 1)), end=str(end))


def _sheet(rows):
    return {"csv": "name\n" + "".join(f"row{n}\n" for n in range(rows)), "dry_run": True}


def _tokens_to_embed(count):
    whole, rest = divmod(count, 8000)
    # The engine refuses `dimensions` at once, which saves ten seconds of simulated work.
    return {"input": [[300] * 8000] * whole + [[300] * rest] * bool(rest), "dimensions": 1}


# fmt: off
LIMITS = [
    Limit("body", 16 * MIB, 128 * MIB, "larger than", _packed_body),
    Limit("fields", 128, 100_000, "over 128 fields",
          _post(CHAT, lambda n: dict.fromkeys(map(str, range(n - 3))))),
    Limit("nesting", 64, 1_000_000, "nested",
          _post(CHAT, lambda n: {"metadata": "raw:" + "[" * n + "]" * n})),
    Limit("messages", 16_384, 200_000, "over 16384 items",
          _post(CHAT, lambda n: {"messages": [HI] * n})),
    Limit("tools", 2_048, 50_000, "over 2048 items",
          _post(CHAT, lambda n: {"tools": [_tool(name=f"f{i}") for i in range(n)]})),
    Limit("size of tools", 4 * MIB, 15 * MIB, "over 4194304 bytes",
          _post(CHAT, lambda n: {"tools": _of_bytes(lambda x: [_tool(x)], n)})),
    Limit("size of a format", 512 * KIB, 15 * MIB, "over 524288 bytes",
          _post(CHAT, lambda n: {"response_format": _of_bytes(_schema, n)})),
    Limit("stop strings", 64, 500_000, "length <= 64", _post(CHAT, lambda n: {"stop": ["x"] * n})),
    Limit("logit_bias", 1_024, 200_000, "length <= 1024",
          _post(CHAT, lambda n: {"logit_bias": dict.fromkeys(map(str, range(n)), 0)})),
    Limit("prompts", 256, 500_000, "256", _post(TEXT, lambda n: {"prompt": ["a"] * n})),
    Limit("inputs to embed", 2_048, 500_000, "2,?048",
          _post(EMBED, lambda n: {"input": ["a"] * n})),
    Limit("tokens to embed", 300_000, 1_000_000, "over 300000", _post(EMBED, _tokens_to_embed)),
    Limit("echoed logprobs", 2_048, 30_000, "at most 2048",
          _post(TEXT, lambda n: {"prompt": [300] * n, "echo": True, "logprobs": 0})),
    Limit("logprobs in one answer", 12_500, 30_000, "too many logprobs",
          _post(CHAT, lambda n: {"max_tokens": n, "n": 4, "logprobs": True, "top_logprobs": 19})),
    Limit("metadata of a response", 64 * KIB, 15 * MIB, "metadata",
          _post("/v1/responses", lambda n: {"metadata": _of_bytes(lambda x: {"a": x}, n)})),
    Limit("tools of a response", 2_048, 50_000, "2,?048",
          _post("/v1/responses",
                lambda n: {"tools": [{"type": "function", "name": f"f{i}"} for i in range(n)]})),
    Limit("ids to price", 10_000, 200_000, "at most 10,000",
          _post("/v1/huggingface/billing", lambda n: {"requestIds": ["a"] * n})),
    Limit("days of usage", 366, 700_000, "366", _usage),
    Limit("tenant's name", 100, 1_000_000, "at most 100",
          _admin("/tenants", lambda n: {"name": str(next(_numbers)).ljust(n, "x")})),
    Limit("weight", 1_000, 10**300, "1,?000",
          _admin("/tenants", lambda n: {"name": f"heavy-{next(_numbers)}", "weight": n})),
    Limit("amount", 10**9 * NANO, 10**300, "1,000,000,000|out of range",
          _admin("/tenants/{tenant}/top-ups", lambda n: {"amount_nano": n})),
    Limit("tenants in a file", 5_000, 200_000, "5,000", _admin("/tenant-imports", _sheet)),
    Limit("silence", 30 * 86_400, 10**300, "30 days",
          _admin("/silences", lambda n: {"alert": "disk_full", "seconds": n})),
]
# fmt: on
