import asyncio

import pytest

from appliance.controller.rounds import run_rounds
from appliance.errors import StoreUnavailable


class Enough(BaseException):
    pass


def test_a_failed_round_is_tried_again_and_only_a_surprise_is_logged(home, store, caplog):
    failures = [StoreUnavailable("Busy."), ValueError("a surprise"), Enough()]

    def work(_):
        raise failures.pop(0)

    with pytest.raises(Enough):
        asyncio.run(run_rounds(home, "books", work, pause_seconds=0.01))
    assert caplog.messages == ["A round of the books failed, and will be tried again."]
