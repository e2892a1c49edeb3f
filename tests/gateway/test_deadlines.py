"""A stream that flows is looked at seldom, and still no deadline of its passes unseen."""

from unittest.mock import Mock

import pytest

from appliance.gateway.deadlines import Deadlines
from appliance.host.settings import DeadlineSettings

NOW = 100


def next_look(total=3600, stream=True, begun=True, **settings):
    order, reply = Mock(prompt_tokens=1, request=Mock(stream=stream)), Mock(begun=begun and stream)
    relay = Mock(sending=False, heard_at=NOW - 1, said_at=NOW - 2, meter=Mock(begun=begun))
    deadlines = Deadlines(DeadlineSettings(**settings), order, relay, reply, 0, total)
    deadlines.dispatched_at = NOW - 3
    return deadlines.check(NOW, Mock(), Mock(), pytest.fail) - NOW


@pytest.mark.parametrize(
    ("case", "seconds"),
    [
        ({"keep_alive_seconds": 10}, 8),
        ({"silence_seconds": 5}, 4),
        ({"slow_client_seconds": 3}, 3),
        ({"total": NOW + 2}, 2),
        ({"stream": False, "silence_seconds": 30}, 29),
        ({"begun": False}, 0),
    ],
    ids=str,
)
def test_the_next_look_is_at_the_first_deadline_that_could_pass(case, seconds):
    assert next_look(**case) == seconds
