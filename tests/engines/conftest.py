"""Fixtures for the engine tests."""

import gc

import pytest


@pytest.fixture
def disable_garbage_collector():
    """Disable the cyclic collector: it runs on any thread, so GPU objects must not rely on it."""
    gc.disable()
    yield
    gc.enable()
