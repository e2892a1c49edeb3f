"""What `up` prints once the box serves."""

import json
import shlex
import sys
from pathlib import Path

from msgspec import Struct

from appliance.billing.money import format_amount

_QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Welcome(Struct, frozen=True, kw_only=True):
    url: str
    home: str
    device: str
    gpus: int
    models: list[str]
    currency: str
    # Those of `models` that make embeddings.
    embedding_models: list[str] = []
    # Set on the run that made the first tenant.
    tenant: str | None = None
    key: str | None = None
    credit_nano: int | None = None


def welcome_text(box: Welcome, *, default_home: bool) -> str:
    where = {
        "gpu": f"on {box.gpus} GPU{'s' * (box.gpus != 1)}",
        "cpu": "in TRIAL MODE: real vLLM on the CPU, since no NVIDIA GPU was found",
        "simulated": f"on {box.gpus} SIMULATED GPU{'s' * (box.gpus != 1)}: answers are made up",
    }[box.device]
    command = _own_command() + ("" if default_home else f" --home {shlex.quote(box.home)}")
    lines = [
        f"Serving {', '.join(box.models) or 'no model yet'} {where}.",
        "",
        f"  API   {box.url}/v1",
        f"  Home  {box.home}",
        "",
    ]
    if not box.models:
        lines += [f"No version is live. See `{command} model list`, and gate one.", ""]
    if box.key is None:
        lines += [f"Keys work as before. For a new one: {command} key add TENANT"]
    else:
        credit = f"{format_amount(box.credit_nano or 0)} {box.currency}"
        lines += [
            f"The tenant '{box.tenant}' has {credit} of trial credit. Its key is shown only now:",
            "",
            f"  {box.key}",
            "",
            *(_snippets(box, box.key) if box.models else ()),
            "",
            f"See what it cost: {command} tenant show {box.tenant}",
        ]
    return "\n".join([*lines, "Ctrl-C stops the box."])


def _snippets(box: Welcome, key: str) -> list[str]:
    """Flush left, so that they work as pasted."""
    chats = [name for name in box.models if name not in box.embedding_models]
    if not chats:
        return _embedding_snippets(box, key)
    body = {"model": chats[0], "messages": _QUESTION, "max_tokens": 60}
    return [
        *_opening(box, key, "chat/completions", body),
        "stream = client.chat.completions.create(",
        f"    model={json.dumps(chats[0])},",
        f"    messages={json.dumps(_QUESTION)},",
        "    max_tokens=60,",
        "    stream=True,",
        ")",
        "for chunk in stream:",
        '    print(chunk.choices[0].delta.content or "", end="", flush=True)',
    ]


def _embedding_snippets(box: Welcome, key: str) -> list[str]:
    body = {"model": box.models[0], "input": "A cat sits."}
    return [
        *_opening(box, key, "embeddings", body),
        f'made = client.embeddings.create(model={json.dumps(box.models[0])}, input="A cat sits.")',
        "print(made.data[0].embedding[:4])",
    ]


def _opening(box: Welcome, key: str, route: str, body: object) -> list[str]:
    return [
        "Try it with curl:",
        "",
        f"curl -sS {box.url}/v1/{route} \\",
        f"  -H 'Authorization: Bearer {key}' \\",
        "  -H 'Content-Type: application/json' \\",
        f"  -d {shlex.quote(json.dumps(body))}",
        "",
        "Or in Python (pip install openai):",
        "",
        "from openai import OpenAI",
        f'client = OpenAI(base_url="{box.url}/v1", api_key="{key}")',
    ]


def _own_command() -> str:
    """In a clone, the command is the script at its root."""
    script = Path(sys.prefix).parent / "tokenbooth"
    if not script.is_file():
        return "tokenbooth"
    return "./tokenbooth" if script.parent == Path.cwd() else shlex.quote(str(script))
