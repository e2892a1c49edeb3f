"""Thrift's compact encoding, in which a Parquet file's footer is written.

No schema is needed: a struct is `{field id: (type, value)}` and a list is `(type, items)`, so
whatever is not changed is written back as it was read.
"""

from typing import Any

Fields = dict[int, tuple[int, Any]]

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)


def decode(data: bytes) -> Fields:
    """Raises ValueError for anything but a struct."""
    try:
        return _read_struct(data, 0)[0]
    except (IndexError, RecursionError) as error:
        raise ValueError("it is cut short") from error


def encode(fields: Fields) -> bytes:
    out = bytearray()
    _write(out, STRUCT, fields)
    return bytes(out)


def _read_struct(data: bytes, at: int) -> tuple[Fields, int]:
    fields: Fields = {}
    number = 0
    while head := data[at]:
        kind, at = head & 15, at + 1
        if head >> 4:
            number += head >> 4
        else:
            number, at = _read(data, at, I16)
        # A field's boolean is its type.
        value, at = (None, at) if kind in (TRUE, FALSE) else _read(data, at, kind)
        fields[number] = kind, value
    return fields, at + 1


def _read(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if I16 <= kind <= I64:
        zigzag, at = _read_varint(data, at)
        return (zigzag >> 1) ^ -(zigzag & 1), at
    if kind == STRUCT:
        return _read_struct(data, at)
    if kind in (LIST, SET):
        size, inner, at = data[at] >> 4, data[at] & 15, at + 1
        if size == 15:
            size, at = _read_varint(data, at)
        items = []
        for _ in range(size):
            item, at = _read(data, at, inner)
            items.append(item)
        return (inner, items), at
    if kind == BINARY:
        size, at = _read_varint(data, at)
    elif kind in (TRUE, FALSE, BYTE, DOUBLE):
        size = 8 if kind == DOUBLE else 1
    else:
        raise ValueError(f"it has a value of type {kind}")
    if at + size > len(data):
        raise IndexError
    return data[at : at + size], at + size


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 128:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _write(out: bytearray, kind: int, value: Any) -> None:
    if I16 <= kind <= I64:
        _write_varint(out, (value << 1) ^ (value >> 63))
    elif kind == STRUCT:
        last = 0
        for number, (inner, field) in sorted(value.items()):
            if 0 < number - last < 16:
                out.append((number - last) << 4 | inner)
            else:
                out.append(inner)
                _write(out, I16, number)
            if inner not in (TRUE, FALSE):
                _write(out, inner, field)
            last = number
        out.append(0)
    elif kind in (LIST, SET):
        inner, items = value
        out.append(min(len(items), 15) << 4 | inner)
        if len(items) >= 15:
            _write_varint(out, len(items))
        for item in items:
            _write(out, inner, item)
    else:
        if kind == BINARY:
            _write_varint(out, len(value))
        out += value


def _write_varint(out: bytearray, value: int) -> None:
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)
