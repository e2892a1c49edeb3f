"""Paths as people type them, and text as their editors save it."""

import json
import os
from pathlib import Path


def typed_path(typed: str | os.PathLike[str]) -> Path:
    """Absolute. Path's own methods raise RuntimeError for `~nobody` and for a loop of links."""
    return Path(os.path.realpath(os.path.expanduser(typed)))  # noqa: PTH111


def saved_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, without its mark. Raises UnicodeError."""
    return content.decode(json.detect_encoding(content), errors)
