"""A simulated box with invented tenants and a month of generated history.

`appliance.demo(home=None, *, settings="", port=None, seed=0)` starts one, and gives its `Box`.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """Importing a package binds its name, so `appliance.demo` cannot also be a function."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return import_module("appliance.library.box").start_demo(*arguments, **options)


sys.modules[__name__].__class__ = _CallablePackage
