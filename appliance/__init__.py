"""Tokenbooth turns one multi-GPU server into a token-selling API.

In Python, `appliance.connect()` gives the box, and `appliance.demo()` starts a simulated one.
"""

from importlib import import_module

# Every process imports this module, so even `typing` is left out.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

__version__ = "0.2.0"


def __getattr__(name: str) -> "Any":
    if name == "demo":
        return import_module("appliance.demo")
    if name in ("connect", "Box"):
        return getattr(import_module("appliance.library.box"), name)
    raise AttributeError(f"module 'appliance' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), "Box", "connect", "demo"]
