"""Turns what a person types in Python into the admin API's orders."""

from decimal import Decimal
from typing import TypeVar

import msgspec

from appliance.billing.money import parse_amount
from appliance.errors import Invalid, did_you_mean

# In currency units. A float is read as it is written, so 0.1 is exactly a tenth.
Amount = str | int | float | Decimal
Order = TypeVar("Order", bound=msgspec.Struct)


def nano(amount: Amount) -> int:
    return parse_amount(
        Decimal(str(amount)) if isinstance(amount, float | Decimal) else str(amount)
    )


def order(shape: type[Order], **given: object) -> Order:
    """A field `budget_nano` is given as `budget`, in currency units."""
    names = {name.removesuffix("_nano"): name for name in shape.__struct_fields__}
    fields = {}
    for name, value in given.items():
        if name not in names:
            hint = did_you_mean(name, names) or f" There are: {', '.join(names)}."
            raise Invalid(f"There is no option '{name}'.{hint}")
        is_amount = names[name] != name and value is not None
        fields[names[name]] = nano(value) if is_amount else value  # type: ignore[arg-type]
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise Invalid(f"{str(error).replace('$.', '')}. Correct that option.") from None
