"""Says how to get the `notebooks` extra, which a box that only serves does without."""

import shlex
import sys
from importlib.util import find_spec

from appliance.errors import Unavailable

# By their own names: this release may have come from a clone or a file, and not from an index.
PACKAGES = ("altair", "jupyterlab", "openai", "pandas", "pyarrow")


def require_extra(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *PACKAGES])
        raise Unavailable(
            f"This needs the `notebooks` extra, of which {', '.join(missing)} "
            f"{'is' if len(missing) == 1 else 'are'} missing. Install it with: {command}"
        )
