"""Says how to get the `notebooks` extra, which a box that only serves does without."""

import shlex
import sys
from importlib.metadata import requires
from importlib.util import find_spec

from appliance.errors import Unavailable


def require_extra(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        # By their own names: this release may have come from a clone or a file, not an index.
        lines = (line.partition(";") for line in requires("tokenbooth") or ())
        wanted = [package.strip() for package, _, marker in lines if "notebooks" in marker]
        command = shlex.join([sys.executable, "-m", "pip", "install", *wanted])
        raise Unavailable(
            f"This needs the `notebooks` extra, of which {', '.join(missing)} "
            f"{'is' if len(missing) == 1 else 'are'} missing. Install it with: {command}"
        )
