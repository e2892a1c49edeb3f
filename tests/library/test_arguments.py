from decimal import Decimal

from appliance.library.arguments import nano


def test_a_decimal_is_exact_however_it_prints():
    assert (nano(Decimal("1E+2")), nano(Decimal("5.00E-7"))) == (100 * 10**9, 500)
