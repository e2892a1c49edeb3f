import json

import pytest
from click.testing import CliRunner

from appliance.cli.main import tokenbooth


@pytest.fixture
def command(home):
    """The real command, in this process. An error of ours is raised."""

    def run(*arguments):
        words = ["--home", str(home.root), *map(str, arguments)]
        done = CliRunner().invoke(tokenbooth, words, catch_exceptions=False)
        return json.loads(done.stdout) if "--json" in words else done

    return run
