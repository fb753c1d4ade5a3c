from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark this folder's tests as long, since Triton's interpreter and compiler are slow.

    test_cuda.py cannot do so itself, as it must also run where pytest is not installed.
    """
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.long)
