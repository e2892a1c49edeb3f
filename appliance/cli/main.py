"""The `tokenbooth` command. A command's module is imported only when it is run."""

import errno
import importlib
import io
import os
import sys
from typing import TYPE_CHECKING

import click

from appliance import __version__
from appliance.errors import TokenboothError, did_you_mean

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Each name is also that of its module in this package, and of the command in that module.
COMMANDS = {
    "up": "Run the box in the foreground.",
    "demo": "Start a simulated 8-GPU box with traffic, and open the screen.",
    "tui": "Open the operator's screen.",
    "status": "Show the gateway, the controller, pools and engines.",
    "events": "Show recent decisions, faults and alerts.",
    "slo": "Show and set service objectives, and the budget left.",
    "alert": "List, silence, route and test alerts.",
    "explain": "Show the evidence behind an alert or a request.",
    "request": "List or cancel running requests.",
    "batch": "List or cancel tenants' batches.",
    "tenant": "Add, change, import, suspend and close tenants.",
    "key": "Make, list and revoke API keys.",
    "credit": "Top up, refund, adjust and write off.",
    "price": "Set, approve and list prices.",
    "fee": "Set, list and end monthly fees.",
    "statement": "Print a tenant's statement for a month.",
    "ledger": "Verify the books, or look up a request.",
    "usage": "Sum up usage and revenue.",
    "sql": "Query usage with DuckDB.",
    "cost": "Set and list the cost of a GPU-hour.",
    "notebook": "Open the notebooks in JupyterLab.",
    "webhook": "Be told when a tenant runs low or nears its budget.",
    "operator": "Manage operators and their tokens.",
    "audit": "Show who changed what.",
    "isolation": "Show the canary's findings, and rotate salts or the master secret.",
    "prove": "Write a signed report on isolation, or verify one.",
    "model": "Add, gate, limit and retire models.",
    "rollout": "Move traffic to a new version of a model, or pin one.",
    "adapter": "Add, list and remove tenants' LoRA adapters.",
    "engine": "Install, list and remove versions of vLLM.",
    "pool": "List, size and restart pools of engines.",
    "gpu": "List, cordon and drain GPUs.",
    "plan": "Estimate whether a model fits, and where it breaks even.",
    "simulate": "Replay a trace through the scaler, queue and router.",
    "bench": "Measure what the gateway costs on this box.",
    "doctor": "Check this server, and say how to fix what is wrong.",
    "install": "Install the box as a systemd service.",
    "uninstall": "Remove the service, and keep the data.",
    "upgrade": "Move to another release, or back, without cutting a stream.",
    "restart": "Restart the gateway and the controller without cutting a stream.",
    "maintenance": "Drain the box for work on the server, or resume.",
    "config": "Check or show the settings.",
    "completion": "Print a shell's completion script.",
    "backup": "Write a backup, also while serving.",
    "restore": "Verify a backup and put it in place.",
}

# What people try first, and the command that does it.
_OTHER_WORDS = {
    "invoice": "statement",
    "bill": "statement",
    "customer": "tenant",
    "user": "tenant",
    "topup": "credit add",
    "refund": "credit refund",
    "start": "up",
    "serve": "up",
    "logs": "pool logs",
    "settings": "config",
    "help": "--help",
    "version": "--version",
}


class _LazyGroup(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Click suggests only among the commands that are loaded."""
        word = args[0]
        if word not in COMMANDS and not word.startswith("-") and not ctx.resilient_parsing:
            meant = _OTHER_WORDS.get(word) or _OTHER_WORDS.get(word.removesuffix("s"))
            hint = f" Did you mean '{meant}'?" if meant else did_you_mean(word, COMMANDS)
            ctx.fail(f"No such command {word!r}.{hint}")
        return super().resolve_command(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"appliance.cli.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        """Click's own would import every command."""
        from click.shell_completion import CompletionItem

        names = [CompletionItem(n, help=h) for n, h in COMMANDS.items() if n.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--home", metavar="FOLDER", help="The box's data folder (or TOKENBOOTH_HOME).")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.version_option(__version__, prog_name="tokenbooth")
@click.pass_context
def tokenbooth(context: click.Context, home: str | None, as_json: bool) -> None:
    """Turn one multi-GPU server into a token-selling API.

    \b
    Example:
      tokenbooth up --simulate 4
    """
    context.meta.update(home=home, as_json=as_json)


def main() -> None:
    # httpx would load rich and pygments for a command line of its own, which takes 50 ms.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # A name can hold any character, and a terminal that is not UTF-8 cannot show them all.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(tokenbooth.main(prog_name="tokenbooth", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "tokenbooth"
        _fail(f"{error.format_message()} See `{where} --help`.", 2)
    except click.Abort:
        _fail("Interrupted.", 130)
    except (TokenboothError, click.ClickException) as error:
        _fail(str(error), 1)
    except OSError as error:
        place = f": {os.fsdecode(error.filename)}" if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = " Free some space and run it again." if full else ""
        _fail(f"{error.strerror or error}{place}.{fix}", 1)


def _fail(message: str, status: int) -> None:
    line = "".join(c if c.isprintable() else " " for c in message)
    click.echo(f"tokenbooth: {line}", err=True)
    sys.exit(status)
