from contextlib import closing

import pytest

from tests.torch.pool import Pool


@pytest.fixture(scope="session")
def four_ranks():
    with closing(Pool(4)) as pool:
        yield pool


@pytest.fixture(scope="session")
def six_ranks():
    with closing(Pool(6)) as pool:
        yield pool
