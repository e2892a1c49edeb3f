import asyncio
import gzip

import pytest

from appliance.gateway.bodies import BodyRoom
from appliance.gateway.errands import CapturedReply
from appliance.host.settings import GatewaySettings
from appliance.protocol.errors import ApiError

MIB = 2**20
GZIP = {b"content-encoding": b"gzip"}


@pytest.fixture
def room():
    return BodyRoom(GatewaySettings(max_body_bytes=MIB, max_bodies_bytes=8 * MIB))


def read(room, body, tenant=1, headers=None):
    """The request's id, or the code of its refusal."""
    reply = CapturedReply(body, headers)
    try:
        asyncio.run(room.read(reply, tenant, 60))
    except ApiError as error:
        room.release(reply.request_id)
        return error.fault.code
    return reply.request_id


def test_a_tenant_gets_a_quarter_of_the_room_and_small_bodies_always_pass(room):
    first, _ = read(room, bytes(MIB)), read(room, bytes(MIB))
    assert read(room, bytes(MIB)) == "large_bodies_limit"
    for tenant in (2, 2, 3, 3, 4, 4):
        assert len(read(room, bytes(MIB), tenant)) == 36
    assert read(room, bytes(MIB), 5) == "pool_saturated"
    assert len(read(room, bytes(1000))) == 36
    room.release(first)
    assert len(read(room, bytes(MIB), 5)) == 36


def test_gzip_is_bounded_after_inflation_and_must_be_whole(room):
    assert len(read(room, gzip.compress(bytes(MIB)), headers=GZIP)) == 36
    assert read(room, gzip.compress(bytes(MIB + 1)), 2, GZIP) == "body_too_large"
    for broken in (b"", b"{}", gzip.compress(b"{}")[:-1], gzip.compress(b"{}") + b"x"):
        assert read(room, broken, 3, GZIP) == "invalid_json"


def test_a_character_set_given_as_a_coding_is_no_coding(room):
    assert len(read(room, b"{}", headers={b"content-encoding": b"UTF-8"})) == 36
    assert read(room, b"{}", headers={b"content-encoding": b"br"}) == "invalid_value"
