"""Watches thresholds and delivers what is queued, for as long as the controller lives."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import NoReturn

from appliance import clock
from appliance.billing import thresholds
from appliance.controller.backend import Backend
from appliance.controller.rounds import surviving
from appliance.observe import webhooks
from appliance.observe.webhook_sender import send
from appliance.observe.webhooks import Message, Receiver

_ROUND_SECONDS = 1.0
_MESSAGES_A_ROUND = 50


async def run_webhooks(backend: Backend) -> NoReturn:
    """Each receiver has a task of its own, so that a slow one holds up no other."""
    sending: dict[int, asyncio.Task[None]] = {}

    async def one_round() -> None:
        now = clock.now()
        if changes := await backend.read(partial(thresholds.find_changes, now=now)):
            await backend.write(partial(thresholds.apply_changes, changes=changes, now=now))
        # Before the read, which may still show what a task is about to finish.
        busy = {receiver_id for receiver_id, task in sending.items() if not task.done()}
        due = await backend.read(partial(webhooks.due_messages, now=now, limit=_MESSAGES_A_ROUND))
        for receiver, messages in due:
            if receiver.id not in busy:
                delivering = _surviving(_deliver(backend, receiver, messages))
                sending[receiver.id] = tasks.create_task(delivering)

    async with asyncio.TaskGroup() as tasks:
        while True:
            await _surviving(one_round())
            await asyncio.sleep(_ROUND_SECONDS)


async def _deliver(backend: Backend, receiver: Receiver, messages: list[Message]) -> None:
    """Stops at a failure, so that the next round reads the URL and the secret anew."""
    for message in messages:
        attempt = await send(receiver, message)
        noted = partial(webhooks.note_attempt, receiver=receiver, message=message)
        await backend.write(partial(noted, now=clock.now(), trouble=attempt.trouble))
        if not attempt.delivered:
            return


async def _surviving(work: Awaitable[None]) -> None:
    with surviving("webhooks"):
        await work
