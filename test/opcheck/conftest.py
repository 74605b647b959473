import pytest


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """Keep the files of large reproductions out of the checkout."""
    monkeypatch.setenv("DEVTEST_CACHE_DIR", str(tmp_path / "cache"))
