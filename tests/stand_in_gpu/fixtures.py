"""For the tests that run on the stand-in, in either framework."""

import pytest

from tests.stand_in_gpu.controls import StandIn


@pytest.fixture
def gpu():
    driver = StandIn()
    driver.take()
    return driver


@pytest.fixture(autouse=True)
def no_warning_from_probe(recwarn):
    """It warns when it leaves the native route, or stops recording."""
    yield
    assert [w.message for w in recwarn if str(w.message).startswith("probe:")] == []
