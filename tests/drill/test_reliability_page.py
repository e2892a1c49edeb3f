"""docs/reliability.md names only checks that exist, and every fault of the drill."""

import re

from bench.drill.schedule import KINDS
from tests.support.shared_data import ROOT

PAGE = (ROOT / "docs" / "reliability.md").read_text()


def test_the_tests_that_it_names_exist():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", PAGE)
    assert named
    source = {file: (ROOT / "tests" / file).read_text() for file, _ in named}
    assert [name for file, name in named if f"def {name}(" not in source[file]] == []


def test_it_names_each_fault_of_the_drill_and_no_other():
    assert sorted(set(re.findall(r"`drill: ([a-z_]+)`", PAGE))) == KINDS
