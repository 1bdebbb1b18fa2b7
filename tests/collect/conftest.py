import pytest

from mlgo.store.store import Store


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "timings.db", write=True) as opened:
        yield opened
