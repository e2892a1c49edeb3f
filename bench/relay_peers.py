"""Installs and runs the relays that the gateway is measured beside, each on loopback."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from appliance.benchmark.loads import Subject
from appliance.benchmark.scratch import MODEL
from appliance.benchmark.servers import MockEngine, free_port, listening
from appliance.host.home import user_cache
from bench.relay_nginx import nginx

PACKAGES = {"vllm-router": "vllm-router==0.1.17", "litellm": "litellm[proxy]==1.108.22"}
_KEY = "sk-only-for-this-benchmark"
_NGINX_SITE = """
upstream engine {{ server unix:{engine}; keepalive 256; }}
server {{
  listen 127.0.0.1:{port} backlog=4096;
  client_max_body_size 16m;
  location / {{
    proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection "";
    proxy_buffering off;
  }}
}}
"""
_LITELLM_CONFIG = """
model_list:
  - model_name: {model}
    litellm_params:
      model: hosted_vllm/{model}
      api_base: http://127.0.0.1:{port}/v1
      api_key: none
litellm_settings:
  telemetry: false
general_settings:
  master_key: {key}
"""
# Without these it fetches each from the internet when it starts.
_LITELLM_LOCAL = (
    *("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS"),
    *("AUTOROUTER_PRESETS", "POLICY_TEMPLATES"),
)


def installed(name: str) -> str:
    """The path of its command, in an environment of its own in the user's cache."""
    folder = user_cache() / "peers" / name
    if not (command := folder / "bin" / name).exists():
        print(f"Installing {PACKAGES[name]} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [str(folder / "bin" / "pip"), "install", "-qq", "--no-compile", PACKAGES[name]]
        subprocess.run(pip, check=True)
    return str(command)


@contextmanager
def nginx_peer(folder: Path, engine: MockEngine) -> Iterator[Subject]:
    port = free_port()
    site = _NGINX_SITE.format(engine=engine.socket, port=port)
    with nginx(folder / f"nginx-{port}", site, port) as pid:
        yield Subject(port, pid, _KEY, MODEL)


@contextmanager
def router_peer(engine: MockEngine) -> Iterator[Subject]:
    port = free_port()
    command = [
        *(installed("vllm-router"), "--host", "127.0.0.1", "--port", str(port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
        *("--worker-urls", f"http://127.0.0.1:{engine.port}"),
        *("--policy", "round_robin", "--log-level", "error"),
    ]
    with Path(os.devnull).open("wb") as quiet, listening(command, port, output=quiet) as pid:
        yield Subject(port, pid, _KEY, MODEL)


@contextmanager
def litellm_peer(folder: Path, engine: MockEngine) -> Iterator[Subject]:
    """With a master key and no database, which is the least that it can do."""
    port, config = free_port(), folder / "litellm.yaml"
    config.write_text(_LITELLM_CONFIG.format(model=MODEL, port=engine.port, key=_KEY))
    env = {**os.environ, "LITELLM_TELEMETRY": "False", "LITELLM_LOG": "ERROR"}
    env |= {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_LOCAL}
    command = [installed("litellm"), "--config", str(config), "--num_workers", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with (
        Path(os.devnull).open("wb") as quiet,
        listening(command, port, output=quiet, env=env) as pid,
    ):
        yield Subject(port, pid, _KEY, MODEL)
