"""Changes to a serving profile, as they are typed: `max_sequences=8`, `lora.max_rank=32`."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from appliance.errors import Invalid, did_you_mean
from appliance.registry.manifest import Images, Lora, Profile, Speculative

_SECTIONS = {"images": Images, "lora": Lora, "speculative": Speculative}
_FIELDS = [
    *Profile.__struct_fields__,
    *(f"{name}.{field}" for name, shape in _SECTIONS.items() for field in shape.__struct_fields__),
]
_LARGEST_NUMBER = 2**53


def changed_profile(base: Profile, changes: Mapping[str, Any]) -> Profile:
    """`lora=true` turns a section on with its defaults, and `lora=false` turns it off."""
    fields = msgspec.to_builtins(base)
    # A section's own switch comes last, so that turning it off wins.
    for name in sorted(changes, reverse=True):
        section, _, inner = name.partition(".")
        value = changes[name]
        if inner:
            fields[section] = (fields.get(section) or {}) | {inner: value}
        elif section in _SECTIONS and isinstance(value, bool):
            fields[section] = (fields.get(section) or {}) if value else None
        else:
            fields[section] = value
    return msgspec.convert(fields, Profile)


def checked_profile(base: Profile, changes: Mapping[str, Any]) -> Profile:
    """For changes that an operator has just typed. One whose value is None changes nothing."""
    for name, value in changes.items():
        if name not in _FIELDS:
            hint = did_you_mean(name, _FIELDS) or f" It has: {', '.join(_FIELDS)}."
            raise Invalid(f"A serving profile has no field '{name}'.{hint}")
        if isinstance(value, int) and value > _LARGEST_NUMBER:
            raise Invalid(f"The profile's {name} is too large.")
        if isinstance(value, str) and not re.fullmatch(r"[\w.-]{1,64}", value, re.ASCII):
            raise Invalid(f"The profile's {name} may hold only letters, digits, '_', '.' and '-'.")
    try:
        return changed_profile(base, {k: v for k, v in changes.items() if v is not None})
    except msgspec.ValidationError as error:
        raise Invalid(f"The profile is not valid: {str(error).replace('$.', '')}.") from None


def profile_text(profile: Profile) -> str:
    """What differs from the defaults, and the two sizes, spelt as `--profile` reads it."""
    plain = msgspec.to_builtins(Profile(context_length=1))
    pairs: list[tuple[str, object]] = []
    for name, value in msgspec.to_builtins(profile).items():
        if isinstance(value, dict):
            pairs += [(f"{name}.{key}", inner) for key, inner in value.items() if inner is not None]
        elif value != plain.get(name) or name in ("context_length", "max_sequences"):
            pairs.append((name, value))
    return " ".join(f"{name}={str(v).lower() if isinstance(v, bool) else v}" for name, v in pairs)
