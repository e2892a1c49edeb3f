"""The manual names all that the code offers, and nothing that it does not.

Metrics are compared with a real scrape in `observe/test_prometheus.py`. `manual/` has the examples.
"""

import re
from decimal import Decimal

import click
import msgspec
import pytest

from appliance.client import failures
from appliance.host.settings import Settings
from appliance.protocol.errors import KINDS
from tests.support import public_names
from tests.support.manual import MANUAL, PAGES, code_spans, commands
from tests.support.shared_data import ROOT

SPANS = [span for page in PAGES for span in code_spans(page)]
each_page = pytest.mark.parametrize("page", PAGES)


def test_every_command_takes_json_has_an_example_and_is_in_the_manual():
    lacking = []
    for path, command in commands():
        name = " ".join(path)
        # Also as `pool list|show`.
        mention = r"\b" + r" (?:[a-z-]+\\?\|)*".join(path) + r"\b"
        facts = {
            "--json": any("--json" in option.opts for option in command.params),
            "an example": f"tokenbooth {name}" in (command.help or ""),
            "a mention": re.search(mention, MANUAL),
        }
        lacking += [f"{name}: {what}" for what, holds in facts.items() if not holds]
    assert lacking == []


def test_every_option_is_in_the_manual():
    named = set(re.findall(r"--[a-z][a-z0-9-]*", MANUAL))
    assert [
        f"{' '.join(path)} {option.opts[0]}"
        for path, command in commands()
        for option in command.params
        if isinstance(option, click.Option)
        and not option.hidden
        and named.isdisjoint(option.opts + option.secondary_opts)
    ] == []


def test_every_setting_is_on_a_page_of_its_section_with_its_default():
    wrong = []
    for section, values in msgspec.structs.asdict(Settings()).items():
        text = "\n".join(page for page in PAGES.values() if f"[{section}]" in page)
        for name, default in msgspec.structs.asdict(values).items():
            # A table's row, where the next cell is a bare number.
            stated = re.findall(rf"\| `{name}`[^|`]* \| ([\d,]+\.?\d*) \|", text)
            numbers = [Decimal(each.replace(",", "")) for each in stated]
            if f"`{name}`" not in text:
                wrong.append(f"[{section}] {name} is missing")
            elif numbers and not isinstance(default, msgspec.Struct):
                wrong += [f"[{section}] {name} is {default}"] * (
                    Decimal(f"{default}") not in numbers
                )
    assert wrong == []


def test_every_error_code_is_in_the_manual():
    source = "".join(path.read_text() for path in (ROOT / "appliance").rglob("*.py"))
    of_batches = re.findall(r'\bStop\(\s*"(\w+)"', source)
    assert "empty_file" in of_batches
    assert {*KINDS, *failures._KINDS, *of_batches} - set(SPANS) == set()


def test_the_manual_has_every_route_and_no_other():
    kinds = (name.partition(" ") for name in public_names.offered())
    served = {route for kind, _, route in kinds if kind in ("gateway", "admin")}
    # A parameter is written as {name} or NAME.
    named = {
        re.sub(r"(?<=/)({\w+}|[A-Z_]+\b)", "{}", route[0])
        for span in SPANS
        if (route := re.match(r"(GET|POST|PUT|PATCH|DELETE) /[^ ?]*", span))
    }
    assert {route for route in served - named if not route.startswith("HEAD")} == set()
    assert named - served == set()


@each_page
def test_links_lead_somewhere(page):
    path = ROOT / page if page == "README.md" else ROOT / "docs" / page
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    assert page == "README.md" or f"docs/{page}" in PAGES["README.md"]


@each_page
def test_the_files_and_benchmarks_that_it_names_exist(page):
    files = re.findall(r"(?<![\w/.-])(?:\w+/)+\w+\.py\b", PAGES[page])
    files += [f"bench/{name}" for name in re.findall(r"-m bench\.([a-z_]+)", PAGES[page])]
    places = [ROOT, ROOT / "appliance", ROOT / "tests"]
    assert [
        file
        for file in files
        if not any((at / file).exists() or (at / f"{file}.py").exists() for at in places)
    ] == []
