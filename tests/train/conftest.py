import pytest

from tests.data.episodes import walks, write


@pytest.fixture(scope="session")
def walks_file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("walks") / "walks.h5", [40] * 40, walks([40] * 40))
