"""Ten-minute answers through nginx with the documented configuration, from a simulated engine.

    python -m bench.long_stream [--seconds 600] [--json]

Part of the way through, the engine keeps its output back for 90 s, as a tool parser can.
"""

import argparse
import contextlib
import json
import re
import ssl
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from appliance.benchmark.figures import Figure, quantile, report
from bench.live_box import fixed_box
from bench.relay_nginx import find_nginx, nginx, nginx_version
from tests.support.lines import lines_of
from tests.support.waiting import free_port, wait_for

SITE = Path(__file__).parents[1] / "systemd" / "nginx.conf"
TOKENS = 2000
REFUSALS = 30
# Longer than the 60 s after which nginx, left to its defaults, gives up on a silent answer.
SILENCE_SECONDS = 90
LEAST_SECONDS = 2 * SILENCE_SECONDS


@dataclass
class Heard:
    text: str = ""
    ending: str = "nothing"
    seconds: float = 0.0
    # When each line came, and each line with text in it.
    lines_at: list[float] = field(default_factory=list)
    texts_at: list[float] = field(default_factory=list)


def write_certificate(path: Path) -> None:
    """Self-signed, for loopback, with its key in the same file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=bench")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + secret)


def replaced(site: str, pattern: str, text: str) -> str:
    changed, times = re.subn(pattern, text, site)
    return changed if times else sys.exit(f"{SITE} no longer has `{pattern}`.")


def local_site(port: int, gateway_port: int, certificate: Path) -> str:
    """The documented file, with only what every operator has to set."""
    site = replaced(SITE.read_text(), r"listen 443", f"listen 127.0.0.1:{port}")
    site = replaced(site, r"127\.0\.0\.1:8000", f"127.0.0.1:{gateway_port}")
    return replaced(site, r"/etc/ssl/tokenbooth/\w+\.pem", str(certificate))


def listen(client: httpx.Client, port: int, body: dict[str, Any]) -> Heard:
    heard, started = Heard(), time.monotonic()
    url = f"https://127.0.0.1:{port}/v1/chat/completions"
    try:
        with client.stream("POST", url, json=body) as response:
            if not response.is_success:
                heard.ending = f"HTTP {response.status_code}"
            elif body["stream"]:
                for line in lines_of(response):
                    note_line(heard, line)
            else:
                heard.text = json.loads(response.read())["choices"][0]["message"]["content"]
                heard.ending = "its end"
    except httpx.HTTPError as error:
        heard.ending = type(error).__name__
    heard.seconds = time.monotonic() - started
    return heard


def note_line(heard: Heard, line: str) -> None:
    heard.lines_at.append(time.monotonic())
    if line == "data: [DONE]":
        heard.ending = "its end"
    elif line.startswith("data: "):
        event = json.loads(line[6:])
        if "error" in event:
            heard.ending = event["error"]["code"]
        elif text := event["choices"][0]["delta"].get("content"):
            heard.text += text
            heard.texts_at.append(heard.lines_at[-1])


def judge(name: str, heard: Heard, text: str, seconds: float) -> Figure:
    same = heard.text == text
    return Figure(
        name,
        f"{'the same' if same else 'different'} text, {heard.ending} after {heard.seconds:.0f} s",
        f"whole, {seconds:.0f} s or more",
        same and heard.ending == "its end" and heard.seconds >= seconds,
    )


def judge_pace(heard: Heard, interval: float) -> Iterator[Figure]:
    gaps = [later - earlier for earlier, later in pairwise(heard.texts_at)]
    median, silence = quantile(gaps, 0.5), max(gaps, default=0)
    quiet = max((later - earlier for earlier, later in pairwise(heard.lines_at)), default=0)
    # Behind a buffer, most tokens would come in the same instant as the one before.
    yield Figure(
        "  median time between tokens",
        f"{median:.3f} s",
        f"within half of the engine's {interval:.3f} s",
        abs(median - interval) < interval / 2,
    )
    yield Figure(
        "  longest time without a byte",
        f"{quiet:.1f} s, in {silence:.0f} s without a token",
        "15 s at most, in over 60 s",
        quiet <= 15 and silence > 60,
    )


def judge_refusals(client: httpx.Client, port: int, capped: Any) -> Figure:
    """A refusal can be ready while nginx is still sending the body, and must survive that."""
    wait_for(lambda: capped.chat().status_code == 429, "the limit to be reached")
    url, body = f"https://127.0.0.1:{port}/v1/chat/completions", capped.body("word " * 80_000)
    kept = 0
    for _ in range(REFUSALS):
        with contextlib.suppress(httpx.TransportError):
            kept += client.post(url, json=body, headers=capped.headers).status_code == 429
    name = "400 KB requests over a limit that get their 429"
    return Figure(name, f"{kept} of {REFUSALS}", "all", kept == REFUSALS)


def measure(box: Any, seconds: float) -> Iterator[Figure]:
    folder, tenant = box.output.parent, box.tenant()
    body = tenant.body("Tell me a long story.", max_tokens=TOKENS, seed=1, stream=False)
    box.inject(tokens_per_second=2000)
    text = tenant.post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]
    box.inject(tokens_per_second=TOKENS / seconds)
    write_certificate(certificate := folder / "certificate.pem")
    trust = ssl.create_default_context(cafile=certificate)
    port, hasty_port = free_port(), free_port()
    hasty = replaced(local_site(hasty_port, box.port, certificate), r"proxy_read_timeout .*;", "")
    with (
        ThreadPoolExecutor() as threads,
        nginx(folder / "documented", local_site(port, box.port, certificate), port),
        nginx(folder / "hasty", hasty, hasty_port),
        httpx.Client(
            verify=trust, trust_env=False, headers=tenant.headers, timeout=2 * seconds
        ) as client,
    ):
        yield judge_refusals(client, port, box.tenant(rpm=1))
        streams = {
            name: threads.submit(listen, client, at, body | {"stream": True})
            for name, at in (("stream", port), ("stream, nginx's 60 s read timeout", hasty_port))
        }
        folded = threads.submit(listen, client, port, body)
        time.sleep((seconds - SILENCE_SECONDS) / 2)
        box.inject(hold_output=True)
        time.sleep(SILENCE_SECONDS)
        box.inject(hold_output=None)
        for name, stream in streams.items():
            yield judge(name, stream.result(), text, seconds)
            yield from judge_pace(stream.result(), seconds / TOKENS)
        yield judge("answer that is not streamed", folded.result(), text, seconds)
    billed = [record["completion_tokens"] for record in tenant.records()[1:]]
    yield Figure("output tokens billed", str(billed), f"{TOKENS} each", billed == [TOKENS] * 3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not LEAST_SECONDS <= arguments.seconds <= 3000:
        parser.error(f"--seconds must be from {LEAST_SECONDS} to 3000")
    find_nginx()
    title = f"{TOKENS} tokens from a simulated engine, through {nginx_version()} with TLS"
    with fixed_box(1) as box:
        return report(title, measure(box, arguments.seconds), as_json=arguments.json)


if __name__ == "__main__":
    sys.exit(main())
