import codecs
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Meta, Struct

from appliance.errors import Invalid, NotFound
from appliance.host.settings import load_settings
from appliance.host.toml_files import read_toml


class Rule(Struct, forbid_unknown_fields=True):
    replicas: int


class Door(Struct, forbid_unknown_fields=True):
    port: Annotated[int, Meta(le=65535)]
    seconds: Annotated[float, Meta(gt=0)] | None = None
    rules: tuple[Rule, ...] = ()


class Shop(Struct, forbid_unknown_fields=True):
    name: str
    price: Decimal
    door: Door
    modes: tuple[Literal["fast", "fair"], ...] = ()
    cheap: bool = False


GOOD = """\
# Café “shop”
name = "Köln"
price = 0.100000000000000001
modes = [
  "fast",
]

[door]
port = 80
seconds = 1.5
[[door.rules]]
replicas = 1
[[door.rules]]
replicas = 2
"""
SHOP = Shop("Köln", Decimal("0.100000000000000001"), Door(80, 1.5, (Rule(1), Rule(2))), ("fast",))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("toml") / "shop.toml"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_toml(path, Shop)

    return read


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, ending):
    assert read(GOOD.replace("\n", ending).encode(encoding)) == SHOP


def test_an_old_encoding_is_harmless_in_a_comment_and_refused_in_a_value(read):
    assert read(GOOD.replace("Köln", "Bonn").encode("cp1252")).name == "Bonn"
    with pytest.raises(Invalid, match="line 2: this is not UTF-8"):
        read(GOOD.encode("cp1252"))
    with pytest.raises(Invalid, match="not readable text"):
        read(codecs.BOM_UTF16_LE + b"a")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"Köln"', "“Köln”", "line 2: this has curly quotes"),
        ('"Köln"', '"Köln”', "line 2: this has curly quotes"),
        ('"fast"', "‘fast’", "line 5: this has curly quotes"),
        ('"Köln"', '"Köln', "line 2: a closing quote is missing"),
        ('"Köln"', "Köln", "line 2: text needs double quotes"),
        ('"Köln"', '"C:\\models"', "line 2: put text that holds a backslash in single quotes"),
        ("port =", "port\xa0=", "line 9: this has a special character (no-break space)"),
        ("port =", "port:", "line 9: write `name = value`"),
        ("80", "", "line 9: a value is missing"),
        ("1.5", "1,5", "line 10: write a number like"),
        ("1.5", "30s", "line 10: write a number like"),
        ("1.5", "€1.50", "line 10: write a number like"),
        ("1.5", "None", "line 10: to leave a setting unset"),
        ("\n\n", "\ncheap = True\n", "line 7: write true or false"),
        ("80", "80\nport = 81", "line 10: this is already set"),
        ("# Café", "```toml\n#", "line 1: remove the ``` lines"),
        ("port", "prot", "line 9: 'prot' is not known under [door]. Did you mean 'port'?"),
        ("[door]", "[Door]", "line 8: 'Door' is not known. Did you mean 'door'?"),
        ("seconds", "cheap", "line 10: 'cheap' is not known under [door]. It belongs above every"),
        ("\n\n", "\nport = 1\n", "line 7: 'port' is not known. It belongs under [door]."),
        ("seconds", "zz", "The names here are: port, seconds, rules."),
        ("replicas = 2", "replica = 2", "line 14: 'replica' is not known under [door.rules]. Did"),
        ("port = 80", "", "line 8: port is missing under [door]"),
        ("80", '"80"', "line 9: door.port must be a whole number, without quotes."),
        ("80", "80.5", "line 9: door.port must be a whole number."),
        ("80", "80000", "line 9: door.port must be at most 65535."),
        ("1.5", "0.0", "line 10: door.seconds must be more than 0."),
        ("1.5", "inf", "line 10: this must be a finite number"),
        ("80", "9" * 20, "line 9: door.port must be at most 65535."),
        ("1.5", "-1e300", "line 10: door.seconds must be more than 0."),
        ("1.5", "1e99999999999999999999", "too large"),
        ('"fast"', '"fats"', "line 4: modes must be one of: fair, fast. Did you mean 'fast'?"),
    ],
)
def test_a_mistake_gets_its_line_and_its_fix(read, old, new, said):
    with pytest.raises(Invalid) as mistake:
        read(GOOD.replace(old, new, 1))
    assert said in str(mistake.value)


@given(st.integers(0, len(GOOD)), st.integers(0, 6), st.text("\"'[]=.,\\\n#a1 é\0{", max_size=4))
def test_any_slip_gives_a_value_or_one_line(read, at, removed, typed):
    try:
        outcome = read(GOOD[:at] + typed + GOOD[at + removed :])
    except Invalid as mistake:
        outcome = str(mistake)
    assert isinstance(outcome, Shop) or len(outcome.splitlines()) == 1


def test_a_row_of_nines_means_no_limit_and_fits_the_store(read, home):
    nines = "9" * 20
    shop = read(GOOD.replace("1.5", "1e300").replace("replicas = 2", f"replicas = {nines}"))
    assert shop.door == Door(80, 1e15, (Rule(1), Rule(10**15)))
    home.settings.write_text(f"[gateway]\ndrain_seconds = {nines}\n[limits.shared]\ntpm = {nines}")
    settings = load_settings(home)
    assert (settings.gateway.drain_seconds, settings.limits.shared.tpm) == (2_000_000, 10**15)


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(NotFound, match="There is no file"):
        read_toml(tmp_path / "absent.toml", Shop)
    with pytest.raises(Invalid, match="Is a directory"):
        read_toml(tmp_path, Shop)
