import pytest

from appliance.gateway.desk.rush import Rush


def wait_after(gap, messages=1, waiting=0, open_requests=1):
    rush = Rush()
    for number in range(100):
        rush.note(number * gap, messages, waiting=waiting, open_requests=open_requests)
    return rush.seconds_to_wait(100 * gap)


@pytest.mark.parametrize("company", [{"messages": 2}, {"waiting": 1}, {"open_requests": 2}])
def test_messages_wait_for_each_other_only_when_they_come_thick(company):
    assert wait_after(0.0005, **company) == 0.002
    assert wait_after(0.01, **company) == 0


def test_one_client_alone_never_waits():
    assert wait_after(0.0005) == 0
