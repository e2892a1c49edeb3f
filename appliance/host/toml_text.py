"""Writes values as TOML does, for settings and manifests alike."""

import json
from decimal import Decimal


def toml_value(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{toml_value(key)} = {toml_value(inner)}" for key, inner in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, Decimal):
        return f"{value:f}"
    # JSON's strings, numbers and booleans are TOML's too, but for this one character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
