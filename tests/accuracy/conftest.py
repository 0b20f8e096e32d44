import pytest

from microscale.accuracy import methods


@pytest.fixture
def given_text_only(monkeypatch):
    """A model with random weights writes noise, which would only slow a test down."""
    monkeypatch.setattr(methods, "mixed_ids", methods.calibration_ids)
