import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.libraries import Chat, Client, JsLibrary, Messages, Responses, python_library

ROUTES = {"chat": Chat(), "responses": Responses(), "messages": Messages()}
CLIENTS = ["openai-chat", "openai-responses", "anthropic-messages", "js-chat", "js-responses"]


@pytest.fixture(scope="session")
def js(tmp_path_factory):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("OPENAI'S JS LIBRARY WAS NOT TESTED, since Node or npm is missing")
    folder = shutil.copytree(Path(__file__).with_name("js"), tmp_path_factory.mktemp("js") / "js")
    command = ["npm", "ci", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    if any(code in done.stderr for code in ("ENOTFOUND", "EAI_AGAIN", "ECONNREFUSED", "ETIMEDOUT")):
        pytest.skip("OPENAI'S JS LIBRARY WAS NOT TESTED, since npm cannot reach its registry")
    assert done.returncode == 0, done.stderr
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["node", "driver.mjs"], cwd=folder, **pipes) as driver:
        yield JsLibrary(driver)
        driver.kill()


@pytest.fixture(params=CLIENTS)
def client(request):
    name, route = request.param.split("-")
    library = request.getfixturevalue("js") if name == "js" else python_library(name)
    return Client(library, ROUTES[route])
