"""Tests wait on conditions, never on the clock."""

import contextlib
import socket
import time

# Below the range from which the kernel serves `bind(0)` and outgoing connections.
_PORTS = range(20_000, 32_000)


def wait_for(condition, what, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def free_port():
    """It stays free until it is used: no other test gets it while this process lives."""
    for port in _PORTS:
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX) as claim,
            socket.socket() as probe,
        ):
            claim.bind(f"\0tokenbooth-test-port-{port}")
            probe.bind(("127.0.0.1", port))
            claim.detach()
            return port
    raise AssertionError("no port is free")
