import sys

import cloudpickle
import pytest
from ranks import Ranks


@pytest.fixture(scope="package")
def workers():
    ranks = Ranks()
    yield ranks
    ranks.close()


@pytest.fixture
def on_ranks(workers, request):
    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])
    return workers
