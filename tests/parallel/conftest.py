from contextlib import closing

import pytest

from tests.parallel.ranks import RealRanks


@pytest.fixture(scope="package")
def ranks():
    """Two ranks, which the tests take turns on. A test that breaks their group closes them."""
    with closing(RealRanks()) as started:
        yield started
