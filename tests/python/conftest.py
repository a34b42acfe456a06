import os

import kiln
import pytest
from support import ENVIRONMENT, REAL_MODEL, TINY

os.environ.update(ENVIRONMENT)


@pytest.fixture(scope="session")
def real():
    with kiln.Model(REAL_MODEL, device="cpu", context=1024) as model:
        yield model


@pytest.fixture(scope="session")
def tiny():
    """It has one reply at a time, so a request that was not cancelled holds up the next for good."""
    with kiln.Model(TINY, device="cpu", threads=1, parallel=1, context=1 << 18) as model:
        yield model
