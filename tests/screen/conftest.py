import pytest

from tests.support.screen_sample import SampleBox


@pytest.fixture(autouse=True)
def _with_colour(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.fixture
def sample():
    return SampleBox()
