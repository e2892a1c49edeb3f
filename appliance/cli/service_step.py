"""The steps of `install` and `upgrade` that an installed release does with its own code.

    run appliance.cli.service_step ANSWER_FILE prepare SIMULATED_GPUS [MODEL]...
    run appliance.cli.service_step ANSWER_FILE activate

Earlier and later releases call this, so these two forms must stay.
"""

import sys
from pathlib import Path

import msgspec

from appliance.cli.installed import borrow_the_service_s_home
from appliance.cli.progress import ProgressLine
from appliance.errors import TokenboothError
from appliance.host.service.identity import as_service_user
from appliance.host.service.installing import prepare_home
from appliance.host.service.layout import Layout
from appliance.host.service.upgrading import activate


def _do(step: str, arguments: list[str], progress: ProgressLine) -> object:
    layout = Layout()
    borrow_the_service_s_home(layout)
    if step == "activate":
        return activate(layout, Path(sys.prefix), progress)
    simulate, *models = arguments
    with as_service_user():
        prepare_home(layout.home, models, int(simulate) or None, progress, progress.say)
    return None


def main(answer: str, step: str, *arguments: str) -> int:
    progress = ProgressLine()
    try:
        Path(answer).write_bytes(msgspec.json.encode(_do(step, list(arguments), progress)))
    except (TokenboothError, OSError, KeyboardInterrupt) as error:
        Path(answer).write_text(str(error) or "Interrupted.", encoding="utf-8")
        return 1
    finally:
        progress.clear()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
