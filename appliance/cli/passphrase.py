"""How `backup` and `restore` get a passphrase. It is never an argument, which others can see."""

import functools
import signal
import sys
from collections.abc import Callable
from typing import BinaryIO, cast

import click

from appliance.errors import Invalid

passphrase_file_option = click.option(
    "--passphrase-file",
    metavar="FILE",
    help="Read the passphrase from FILE, or from standard input if it is -. The default is to ask.",
)


def passphrase_source(file: str | None, without: bool, *, twice: bool) -> Callable[[], str] | None:
    if without and file is not None:
        raise click.UsageError("Give either --passphrase-file or --without-secrets.")
    if without:
        return None
    return functools.partial(_ask, twice) if file is None else functools.partial(_read, file)


def clean_up_when_terminated() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _ask(twice: bool) -> str:
    if not sys.stdin.isatty():
        raise Invalid(
            "The secrets need a passphrase, and there is no terminal to ask on. Pass "
            "--passphrase-file FILE (- for standard input), or --without-secrets."
        )
    return str(click.prompt("Passphrase", hide_input=True, confirmation_prompt=twice, err=True))


def _read(file: str) -> str:
    from appliance.host.backup.sealing import passphrase_in

    try:
        with click.open_file(file, "rb") as source:
            return passphrase_in(cast(BinaryIO, source))
    except OSError as error:
        # Without the name, in case the passphrase itself was typed in its place.
        raise Invalid(
            f"Cannot read the passphrase file ({error.strerror}). Check its path."
        ) from None
