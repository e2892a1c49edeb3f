"""What /usr/local/bin/tokenbooth runs: the ordinary command, as the service's user for root."""

import os
import sys
from pathlib import Path

from appliance.cli.main import main
from appliance.errors import TokenboothError
from appliance.host.service.folders import seal
from appliance.host.service.identity import as_service_user
from appliance.host.service.layout import Layout


def borrow_the_service_s_home(layout: Layout) -> None:
    """A program that we start cannot read root's. The operator's Hugging Face token stays."""
    token = Path(os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface", "token")
    os.environ.setdefault("HF_TOKEN_PATH", str(token))
    os.environ["HOME"] = str(layout.cache / "operator-home")


def _main_as_root(layout: Layout) -> None:
    borrow_the_service_s_home(layout)
    try:
        with as_service_user():
            main()
    finally:
        # A restore or a rotation has left a new secret, which the controller must not own.
        seal(layout.home)


if __name__ == "__main__":
    layout = Layout()
    # These see to their own rights, and must work on a half-made install.
    is_of_the_system = sys.argv[1:2] in (["install"], ["uninstall"], ["upgrade"])
    try:
        main() if os.geteuid() or is_of_the_system else _main_as_root(layout)
    except TokenboothError as error:
        sys.exit(f"tokenbooth: {error}")
