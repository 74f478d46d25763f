import pytest

from tests.serving.support import make_model


@pytest.fixture
def model():
    return make_model()


@pytest.fixture
def directory(model, tmp_path):
    """A directory that contains `model`."""
    model.save(tmp_path / "model")
    return tmp_path / "model"
