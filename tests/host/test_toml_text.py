import tomllib
from decimal import Decimal

from appliance.host.toml_text import toml_value


def test_what_is_written_reads_back_the_same():
    value = {
        "two words": ['a "quote", a \\ and a\nbreak', "é😀\x7f\x00", ""],
        "numbers": [3, True, Decimal("0.000000001"), Decimal("1.40")],
        "empty": {},
    }
    assert tomllib.loads(f"value = {toml_value(value)}", parse_float=Decimal) == {"value": value}


def test_an_amount_is_written_without_an_exponent():
    assert toml_value((Decimal("1E+2"), Decimal("5E-7"))) == "[100, 0.0000005]"
