"""Which messages share a trip to the desk."""

import asyncio
from unittest.mock import Mock

import uvloop

from appliance.gateway.desk_client import DeskClient


def batches(act):
    async def run():
        desk, sent = DeskClient(Mock(), Mock()), asyncio.Queue()
        desk._loop, desk._link = asyncio.get_running_loop(), Mock(send=sent.put_nowait)
        await act(desk)
        return await asyncio.wait_for(sent.get(), 60)

    return uvloop.run(run())


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def test_a_message_takes_along_those_that_follow_at_once_and_waits_for_no_other():
    async def act(desk):
        for message, pause in (("a", 2), ("b", 6), ("c", 0)):
            desk.send(message)
            await turns(pause)

    assert batches(act) == ["a", "b"]


def test_a_steady_trickle_holds_no_message_for_long():
    async def act(desk):
        for number in range(50):
            desk.send(number)
            await turns(2)

    assert len(batches(act)) <= 7


def test_a_patient_message_leaves_with_the_next():
    async def act(desk):
        desk.send("ending", 3600)
        await turns(20)
        desk.send("admission")

    assert batches(act) == ["ending", "admission"]


def test_a_patient_message_leaves_alone_in_the_end():
    async def act(desk):
        desk.send("ending", 0.001)

    assert batches(act) == ["ending"]
