"""JSON as other languages write it."""

import pytest

from appliance.batches.lines import read_line
from appliance.gateway.key_routes import _terms
from appliance.protocol.errors import ApiError
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.json_text import HALF_A_PAIR
from appliance.protocol.requests import parse_request


def parse(fields):
    return parse_request(Endpoint.TEXT, b'{"model":"m",%s}' % fields)


def refusal(fields):
    with pytest.raises(ApiError) as raised:
        parse(fields)
    return raised.value.fault


def test_a_whole_number_may_have_a_point_or_an_exponent():
    request = parse(b'"prompt":[5.0,6],"max_tokens":10.0,"seed":1e3')
    assert repr((request.prompts, request.max_tokens)) == "([[5, 6]], 10)"
    assert repr(request.passed["seed"]) == "1000"
    assert _terms(b'{"rpm":60.0,"limit":0.1}').rpm == 60
    assert _terms(b'{"rpm":60.0,"limit":12345678.123456789}').spend_limit_nano == 12345678123456789


@pytest.mark.parametrize("number", [b"10.5", b"0.0", b"1e999", b"1e17", b'"10"', b"true"])
def test_nothing_else_becomes_one(number):
    assert refusal(b'"prompt":"a","max_tokens":' + number).param == "max_tokens"


@pytest.mark.parametrize(
    "text", [rb"\ud83d", rb"a\ud83d and more text", rb"\ude00 b", rb"\ud83d\u0041", rb"\ud83d\n bc"]
)
def test_half_a_surrogate_pair_is_named(text):
    assert refusal(b'"prompt":"%s"' % text).message == HALF_A_PAIR
    line = read_line(1, b'{"custom_id":"a","body":{"prompt":"%s"}}' % text, "/v1/completions")
    assert line.fault.message == HALF_A_PAIR


def test_a_whole_pair_is_not_blamed_for_another_mistake():
    assert parse(rb'"prompt":"\ud83d\ude00"').prompts == ["😀"]
    assert "must be one JSON object" in refusal(rb'"prompt":"\ud83d\ude00').message
