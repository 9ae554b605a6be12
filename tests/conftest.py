import os
import signal

import pytest
from hypothesis import settings

from wmrt.kernels.card import find_card

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

# A background job, or one under nohup, inherits these as ignored, and the tests send them.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    os.environ["WMRT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


# These start first, so that no worker is left alone with one of them at the end.
SLOW_MODULES = (
    "test_guides",
    "test_fused",
    "test_cuda",
    "test_manual",
    "test_train",
    "test_offline",
    "test_demo",
)


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOW_MODULES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not find_card():
        pytest.skip("There is no NVIDIA card.")
