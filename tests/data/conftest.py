import pytest

from f2c.data import parallel


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """Forking a pool costs more than packing a few images. The tests of workers ask for them."""
    monkeypatch.setattr(parallel, "usable_cores", lambda: 1)
