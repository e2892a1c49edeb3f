"""Writes `tests/releases/NAME`. See `scripts/fix-release`."""

import json
import shutil
import tempfile
from pathlib import Path

from appliance import __version__
from tests.support import public_names
from tests.support.release_home import make_home
from tests.support.shared_data import ROOT

RELEASES = ROOT / "tests" / "releases"


def fix_release():
    # Directly under /tmp, since a deep home keeps its sockets outside itself.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        made = Path(scratch, "release")
        said = make_home(Path(scratch), made / "home")
        (made / "said.json").write_text(json.dumps(said, indent=1, ensure_ascii=False) + "\n")
        (made / "public.txt").write_text(public_names.to_text(public_names.offered()))
        shutil.rmtree(RELEASES / __version__, ignore_errors=True)
        shutil.move(made, RELEASES / __version__)
    print(f"Wrote tests/releases/{__version__}.")


if __name__ == "__main__":
    fix_release()
