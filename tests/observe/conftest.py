import pytest

from tests.support.slo_rig import SloRig, receiving


@pytest.fixture
def rig(home, store):
    return SloRig(home, store)


@pytest.fixture
def receiver():
    with receiving() as server:
        yield server
