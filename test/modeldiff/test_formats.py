import argparse
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from devtest import dump, record


def rezipped(values, path):
    torch.save(values, "first.pt")
    with zipfile.ZipFile("first.pt") as old, zipfile.ZipFile(path, "w") as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))


def in_shards(values, path):
    Path(path).mkdir()
    for number, (name, value) in enumerate(values.items()):
        save_file({name: value.contiguous()}, f"{path}/model-{number}.safetensors")


def arrays(values, order="="):
    return {k: v.numpy().astype(v.numpy().dtype.newbyteorder(order)) for k, v in values.items()}


WRITERS = {
    "x.safetensors": lambda v, path: save_file({k: x.contiguous() for k, x in v.items()}, path),
    "folder": in_shards,
    "x.npz": lambda v, path: np.savez(path, **arrays(v)),
    "compressed.npz": lambda v, path: np.savez_compressed(path, **arrays(v)),
    "big-endian.npz": lambda v, path: np.savez(path, **arrays(v, ">")),
    "x.pt": torch.save,
    "legacy.bin": lambda v, path: torch.save(v, path, _use_new_zipfile_serialization=False),
    "rezipped.pt": rezipped,
}


@pytest.mark.parametrize("path", WRITERS)
def test_each_format_against_a_recording(path, save, diff):
    values = {
        "a.10": torch.randn(1100, 1000).T,
        "a.2": torch.arange(40)[3::2],
        "flag": torch.tensor(True),
        "empty": torch.ones(0, 3),
    }
    WRITERS[path](values, path)
    done = diff(path, save("a", values))
    assert done.status == 0 and {row["status"] for row in done.rows.values()} == {"equal"}
    values["a.10"][999, 7] += 40
    assert diff(path, save("a", values)).first["details"]["worst"]["at"] == [999, 7]


@pytest.mark.parametrize("name", ["x", "xx"])
def test_a_large_transposed_array_at_any_alignment(name, save, diff):
    x = torch.arange(2200 * 1000, dtype=torch.float64).view(2200, 1000).T
    np.savez("x.npz", **{name: x.numpy()})
    assert diff("x.npz", save("a", {name: x})).rows[name]["status"] == "equal"


def test_a_checkpoint_with_nesting_and_unusual_tensors(save, diff):
    grid = torch.randn(2, 2, dtype=torch.complex64)
    for odd in (torch.eye(3).to_sparse(), grid.conj(), torch.nn.Parameter(grid)):
        content = {"model": {"w": odd}, "epoch": 3, "name": "run"}
        torch.save(content, "x.pt")
        assert list((done := diff("x.pt", save("a", {"": content}))).rows) == [
            *["model.w", "epoch", "name"]
        ]
        assert done.status == 0, done.text
    assert diff("x.pt", save("a", {"": content | {"name": "other"}})).first["name"] == "name"


def test_an_sglang_folder(diff):
    Path("s").mkdir()
    x, expected = torch.randn(4, 6), []
    with record(None, "a"):
        for index, name in enumerate(["z", "a___b_", "z"], 9):
            dump(name, x + index, step=1, layer_id=2)
            expected.append(name)
            for rank, part in enumerate((x + index).chunk(2, 1)):
                tags = f"name={name}___recompute_status=disabled___layer_id=2___tp_rank={rank}"
                path = f"s/step=1___rank={rank}___dump_index={index}___{tags}.pt"
                torch.save({"value": part, "meta": {"name": name}}, path)
    done = diff("s", "a")
    assert done.status == 0 and "3 equal" in done.text and list(done.rows) == expected[:2]


class Intruder:
    def __reduce__(self):
        return Path.touch, (Path("intruded"),)


def test_nothing_is_unpickled_freely(diff):
    Path("s").mkdir()
    torch.save({"value": Intruder()}, "s/step=0___rank=0___dump_index=1___name=x.pt")
    torch.save({"x": Intruder()}, "x.pt")
    torch.save({"x": argparse.Namespace()}, "y.pt")
    np.savez("x.npz", x=np.array([Intruder()]))
    assert [diff(path, path).status for path in ("s", "x.pt", "x.npz")] == [1, 2, 1]
    assert "argparse.Namespace" in diff("y.pt", "y.pt").text
    assert not Path("intruded").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", ["x.safetensors", "x.npz", "compressed.npz", "x.pt", "index"])
def test_a_damaged_file_never_crashes_and_a_short_one_never_passes(path, save, diff):
    values, rng = {"x": torch.randn(8), "y": torch.arange(5)}, random.Random(0)
    good = save("good", values)
    if path == "index":
        path, file = save("a", values), Path("a/rank-0.jsonl")
    else:
        WRITERS[path](values, file := Path(path))
    data = file.read_bytes()
    for _ in range(40):
        at = rng.randrange(len(data) - 20)
        file.write_bytes(data[:at])
        assert diff(good, path).status in (1, 2)
        file.write_bytes(data[:at] + bytes([rng.choice(b'\0\xff-9"[x')]) + data[at + 1 :])
        assert diff(good, path).status in (0, 1, 2)


def test_a_path_that_holds_no_run_is_refused(save, diff):
    Path("text").write_text("hello")
    Path("runs/a").mkdir(parents=True)
    for path, words in [("absent", "No such"), ("text", "not a complete"), ("runs", "such as a")]:
        assert (done := diff(path, path)).status == 2 and words in done.text
    assert diff(save("a", {}), "a").status == 5
    assert diff(save("a", {"x": torch.full((3,), torch.nan)}), "a").status == 2


def test_lone_tensors_match_whatever_saved_them(diff):
    torch.save(x := torch.randn(5), "a.pt")
    np.save("b.npy", x.numpy())
    assert diff("a.pt", "b.npy").status == 0
