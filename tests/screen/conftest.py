import pytest

from tests.support.screen_sample import SampleBox
from tui import app


@pytest.fixture(autouse=True)
def _with_colour(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A stall of the machine would show as a controller that is away, and disable the keys."""
    monkeypatch.setattr(app, "PATIENCE_SECONDS", 30.0)


@pytest.fixture
def sample():
    return SampleBox()
