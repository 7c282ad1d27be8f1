import importlib

import pytest


@pytest.fixture
def counted():
    """Calls a function, and gives the mock's counts of what it did."""
    mock_cuda = importlib.import_module("mock_cuda")

    def count(work, device=None):
        mock_cuda.reset()
        work()
        return mock_cuda.read(device)

    return count
