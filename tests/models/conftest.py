import pytest
from support import f2c


@pytest.fixture(scope="session")
def export(trained, tmp_path_factory):
    """`trained` as an ONNX file, which no test may change."""
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    f2c("export", trained, path)
    return path
