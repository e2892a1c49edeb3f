"""One demo box for all of these tests."""

import pytest

import appliance
from appliance.client import operators
from tests.support.waiting import free_port


@pytest.fixture(scope="session")
def admin_port():
    return free_port()


@pytest.fixture(scope="session")
def demo(admin_port):
    with appliance.demo(settings=f"[network]\nadmin_port = {admin_port}\n") as box:
        yield box
    assert box.demo.process.poll() is not None
    assert not box.demo.home.root.exists()


@pytest.fixture(scope="session")
def laptop(demo, admin_port):
    token = operators.add_operator(demo.connection, "analyst", "read-only").token
    with appliance.connect(f"http://127.0.0.1:{admin_port}", token=token) as box:
        yield box
