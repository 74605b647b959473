import contextlib
import io
import json
import types

import pytest
import torch

from devtest import dump, record
from devtest.cli import main


@pytest.fixture(autouse=True)
def in_a_folder_and_seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(variable, raising=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def save():
    """Record a dict of values in a folder, and return the folder."""

    def save(folder, values, **options):
        with record(None, folder, overwrite=True, **options):
            for name, value in values.items():
                dump(name, value)
        return folder

    return save


@pytest.fixture
def diff(tmp_path):
    """Run ``devtest diff`` in this process. ``rows`` is the JSON report's, by name."""

    def diff(*arguments):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        with (
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(out),
            pytest.raises(SystemExit) as stop,
        ):
            main(["diff", *map(str, arguments), "--json", str(report)])
        document = json.loads(report.read_text()) if report.exists() else {"tensors": []}
        return types.SimpleNamespace(
            status=stop.value.code,
            text=out.getvalue(),
            first=document.get("first_divergence"),
            rows={row["name"]: row for row in document["tensors"]},
        )

    return diff
