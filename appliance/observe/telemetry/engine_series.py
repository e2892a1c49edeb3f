"""Engines' own series, labelled by pool and engine. They are fetched when we are scraped."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import httpx

_DEADLINE_SECONDS = 2.0
_HEADING = re.compile(r"# (HELP|TYPE) (\S+)")
# vLLM calls its data-parallel rank `engine`.
_RANK = re.compile(r'(^|,)engine="')
# Adapters are tenants', and a time of creation is noise.
_LEFT_OUT = re.compile(r"lora|_created$")


class Engine(NamedTuple):
    id: int
    pool: str
    address: str


def fetch(engine: Engine) -> str | None:
    transport = httpx.HTTPTransport(uds=engine.address, verify=False)
    try:
        with httpx.Client(transport=transport, timeout=_DEADLINE_SECONDS, trust_env=False) as http:
            return http.get("http://engine/metrics").raise_for_status().text
    except (httpx.HTTPError, OSError):
        return None


def merge(scrapes: Iterable[tuple[Engine, str]]) -> str:
    """By lines: parsing 74 kB an engine with prometheus_client would cost many times as much."""
    headings: defaultdict[str, dict[str, str]] = defaultdict(dict)
    samples: defaultdict[str, list[str]] = defaultdict(list)
    for engine, text in scrapes:
        pool = engine.pool.replace("\\", "\\\\").replace('"', '\\"')
        ours, family = f'pool="{pool}",engine="{engine.id}"', None
        for line in text.splitlines():
            if heading := _HEADING.match(line):
                kind, name = heading.groups()
                family = name if name.startswith("vllm:") and not _LEFT_OUT.search(name) else None
                if family:
                    headings[family][kind] = line
            elif family and line.startswith(family):
                name, brace, rest = line.partition("{")
                if brace:
                    theirs = _RANK.sub(r'\1rank="', rest, count=1)
                    samples[family].append(f"{name}{{{ours},{theirs}")
                else:
                    samples[family].append(line.replace(" ", f"{{{ours}}} ", 1))
    return "".join(
        f"{line}\n"
        for name, lines in samples.items()
        for line in (*headings[name].values(), *lines)
    )
