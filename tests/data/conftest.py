import pytest

from embscale.config.dataset import DatasetConfig
from embscale.data.cache import load_dataset


@pytest.fixture(scope="session")
def read_dataset():
    """Load a path, a DataFrame or a matrix as `dataset=file` does, with further settings as keywords."""
    return lambda source, **settings: load_dataset(DatasetConfig(path="unused", **settings), source)


@pytest.fixture
def write_file(tmp_path):
    """Write text or bytes under a name in the test's directory, and return the path."""

    def save_content(content, name="data.csv"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save_content
