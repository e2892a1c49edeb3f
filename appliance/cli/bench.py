"""`tokenbooth bench`."""

import sys
from pathlib import Path

import click

from appliance.cli.common import Invocation, with_invocation
from appliance.errors import Invalid


@click.command()
@click.option(
    "--streams",
    type=click.IntRange(1, 10_000),
    help="Open at once. At first, 1,000, or 64 with --model.",
)
@click.option("--model", help="Load the running box's own engines of this model.")
@click.option(
    "--key-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="With --model: holds the API key whose tenant pays for the load.",
)
@with_invocation
def bench(
    invocation: Invocation, streams: int | None, model: str | None, key_file: Path | None
) -> None:
    """Measure what the gateway costs on this box. It takes about a minute.

    It starts a gateway of its own in front of a mock engine, and touches nothing that is served.
    With --model it loads the running box instead, which tenants will feel.

    \b
    Example:
      tokenbooth bench --streams 2000
    """
    from appliance.benchmark.figures import report
    from appliance.benchmark.survey import survey_live, survey_scratch
    from appliance.client.connection import read_token

    if (model is None) != (key_file is None):
        raise Invalid("Give --model and --key-file together, or neither.")
    home = invocation.home
    if model is not None and key_file is not None:
        title = f"The running gateway, with {model}"
        figures = survey_live(home, model, read_token(key_file), streams or 64)
    else:
        title = "One worker and the desk, in front of a mock engine"
        figures = survey_scratch(home.run if home.run.is_dir() else None, streams or 1000)
    sys.exit(report(title, figures, as_json=invocation.as_json))
