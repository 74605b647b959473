"""Files that are damaged, declare what they do not hold, or expand without bounds."""

import codecs
import contextlib
import io
import json
import os
import pickle
import random
import re
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save as safetensors_bytes

from devtest import UsageError, diff_runs, dump, record

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
X = torch.arange(6.0)


def written(write, *values, **options):
    write(buffer := io.BytesIO(), *values, **options)
    return buffer.getvalue()


def pt(content, **options):
    return written(lambda file: torch.save(content, file, **options))


def old_pt(content):
    return pt(content, _use_new_zipfile_serialization=False)


def safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def item(shape, *offsets):
    return {"dtype": "U8", "shape": shape, "data_offsets": offsets}


def npy(shape, data=b"", descr="<f4"):
    text = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode() + b"\n"
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text + data


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return buffer.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def with_pickle(change, content=X):
    """Return what torch.save writes, with its pickle changed."""
    members = unzipped(pt(content))
    members["archive/data.pkl"] = change(members["archive/data.pkl"])
    return zipped(members.items())


def declaring(size, archive):
    """Change the size that the directory gives for an archive's last member."""
    at = archive.rindex(b"PK\1\2") + 24
    return archive[:at] + struct.pack("<I", size) + archive[at + 4 :]


def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value


def all_holding_each_other(count):
    lists = [[] for _ in range(count)]
    for each in lists:
        each += lists
    return lists[0]


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def view_of_storage(shape, strides):
    storage = torch.TypedStorage(wrap_storage=X.untyped_storage(), dtype=X.dtype)
    view = Call(torch._utils._rebuild_tensor_v2, storage, 0, shape, strides, False, OrderedDict())
    return {"x": view, "after": torch.ones(1000)}


def sparse(index, size):
    return torch.sparse_coo_tensor([[index]], [1.0], (size,), check_invariants=False)


DEFLATED = zipfile.ZIP_DEFLATED
SHARED_KEY = b"\x80\2})q\0" + b"h\0\x86q\0" * 60 + b"Ns."
BAD = {
    "empty": (lambda: b"", "it is empty"),
    "lfs": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "zip of something": (lambda: zipped([("a.txt", "")]), "it holds 'a.txt'. Unpack"),
    "zip cut short": (lambda: pt(X)[:-30], "it is cut short"),
    "zip bzip2": (lambda: zipped([("x.npy", npy((0,)))], zipfile.ZIP_BZIP2), "another method"),
    "zip name twice": (lambda: zipped([("x.npy", npy((0,)))] * 2), "holds 'x.npy' twice"),
    "zip size": (
        lambda: declaring(2**31, zipped([("x.npy", npy((2**29,)))], DEFLATED)),
        "'x.npy' declares 2,147,483,648 bytes",
    ),
    "zip expands": (
        lambda: declaring(10**9, zipped([("x.npy", random.Random(0).randbytes(10**6))], DEFLATED)),
        "its members would expand to 1,000,000,000",
    ),
    "st huge dim": (lambda: safetensors({"x": item([0, 10**30], 0, 0)}), "impossible shape"),
    "st huge strides": (lambda: safetensors({"x": item([0, 2**40, 2**40], 0, 0)}), "impossible"),
    "st many dims": (lambda: safetensors({"x": item([1] * 10**5, 0, 1)}, b"."), "impossible"),
    "st negative": (lambda: safetensors({"x": item([-1, -1], 0, 1)}, b"."), "impossible shape"),
    "st shape": (lambda: safetensors({"x": item([9], 0, 1)}, b"."), "takes 9 bytes, but"),
    "st cut short": (lambda: safetensors({"x": item([9], 0, 9)}, b"."), "cut short at 1"),
    "st overlap": (lambda: safetensors(dict.fromkeys("xy", item([1], 0, 1)), b"."), "overlaps"),
    "st gap": (lambda: safetensors({"x": item([1], 1, 2)}, b".."), "follows a gap"),
    "st rest": (lambda: safetensors({"x": item([1], 0, 1)}, b"..."), "last 2 bytes belong to no"),
    "st field": (lambda: safetensors({"x": {"Shape": []}}), "'x' needs a dtype, a shape"),
    "st name twice": (lambda: safetensors(b'{"x": 1, "x": 2}'), "'x' is given twice"),
    "st deep": (lambda: safetensors(b'{"x":' + b"[" * 10**6 + b"}"), "nested too deep"),
    "st length": (lambda: struct.pack("<Q", 2**60) + b"{}", "its header does not have"),
    "st wrong length": (lambda: struct.pack("<Q", 4) + b"{}....", "does not end after the 4"),
    "npy shape": (lambda: npy((10**12,)), "takes 4,000,000,000,000 bytes, but 0 follow"),
    "npy huge dim": (lambda: npy((0, 10**30)), "impossible shape"),
    "npy negative": (lambda: npy((-1,)), "impossible shape"),
    "npy two arrays": (lambda: written(np.save, X) * 2, "use np.savez"),
    "npy empty rows": (lambda: npy((10**10, 0), descr="<U1"), "arrays of text and records would"),
    "npy empty items": (lambda: npy((10**10,), descr="|V0"), "arrays of text and records would"),
    "npy length": (lambda: b"\x93NUMPY\2\0\xff\xff\xff\xff{", "it declares 4,294,967,295 bytes"),
    "npz shape": (lambda: zipped([("x.npy", npy((10**12,)))], DEFLATED), "but 0 follow"),
    "npz reads on": (lambda: zipped([("x.npy", npy((2,))), ("y.npy", npy((0,)))]), "but 0 follow"),
    "pt shared lists": (lambda: pt(doubled([X], 40)), "shares lists, dicts or text"),
    "pt shared empty lists": (lambda: old_pt(doubled([], 40)), "shares lists, dicts or text"),
    "pt shared text": (lambda: pt(["x" * 10**6] * 10**4), "shares lists, dicts or text"),
    "pt shared key": (lambda: with_pickle(lambda _: SHARED_KEY), "shares lists, dicts or text"),
    "pt long key": (lambda: pt({"x" * 10**6: [0] * 10**4}), "shares lists, dicts or text"),
    "pt cycles": (lambda: pt(all_holding_each_other(11)), "shares lists, dicts or text"),
    "pt deep": (lambda: with_pickle(lambda _: b"\x80\2)" + b"\x85" * 10**5 + b"."), "200 levels"),
    "pt expanded": (lambda: pt({"m": X.expand(10**12, 6)}), "of which 'm' is the largest"),
    "pt expanded, old": (lambda: old_pt({"m": X.expand(10**9, 6)}), "'m' is the largest"),
    "pt repeated": (lambda: pt([X.expand(10**6, 6)] * 1000), "would expand to 24,000,000,000"),
    "pt sparse": (lambda: pt(sparse(0, 10**12)), "would expand to 4,000,000,000,000"),
    "pt sparse index": (lambda: pt({"s": sparse(10**9, 4)}), "the sparse tensor 's' is invalid"),
    "pt shape": (lambda: pt(view_of_storage((100,), (1,))), "more bytes than its storage has"),
    "pt strides": (lambda: pt(view_of_storage((2,), (10**9,))), "more bytes than its storage"),
    "pt shape, old": (lambda: old_pt(view_of_storage((100,), (1,))), "is damaged"),
    "pt storage": (
        lambda: with_pickle(lambda data: data.replace(b"K\6t", b"J\0\0\0\x40t")),
        "a storage of 1,073,741,824 elements",
    ),
    "pt bytearray": (lambda: pt(Call(bytearray, 10**10)), "bytearray to make data"),
    "pt allocation": (lambda: pt(Call(torch.FloatTensor, 10**10)), "FloatTensor to make data"),
    "pt codec": (lambda: pt(Call(codecs.encode, b"x", "hex")), "encode to make data"),
    "pt long pickle": (
        lambda: zipped([("a/data.pkl", b"N" * 10**7)], DEFLATED),
        "its pickle would expand to 10,000,000",
    ),
    "pt old cut short": (lambda: old_pt(X)[:150], "cut short"),
    "pt protocol 4": (lambda: pt(X, pickle_protocol=4), "saved with pickle protocol 4"),
    "pt protocol 5, old": (
        lambda: pt(X, pickle_protocol=5, _use_new_zipfile_serialization=False),
        "saved with pickle protocol 5",
    ),
    "pt huge integer": (lambda: pt(10**5000), "an integer of more than 255 bytes"),
    "pt meta": (lambda: pt({"w": X.to("meta")}), "no values for 'w'"),
    "pt script": (lambda: zipped([("m/data.pkl", ""), ("m/constants.pkl", "")]), "TorchScript"),
    "plain pickle": (lambda: pickle.dumps({"x": 1}), "not written by torch.save"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_refused_with_its_cause(kind):
    make, cause = BAD[kind]
    Path("bad").write_bytes(make())
    with pytest.raises(UsageError, match=f"^bad.*{re.escape(cause)}") as raised:
        diff_runs("bad", "bad")
    assert len(str(raised.value)) < 400


def test_a_pipe_is_refused_without_waiting_for_it():
    os.mkfifo("pipe")
    with pytest.raises(UsageError, match="not a regular file"):
        diff_runs("pipe", "pipe")


def test_an_empty_tensor_may_have_long_dims():
    Path("x").write_bytes(safetensors({"x": item([0, 10**18], 0, 0), "y": item([1], 0, 1)}, b"."))
    assert diff_runs("x", "x").passed


@pytest.mark.parametrize("write", [pt, old_pt, lambda content: pt(content, pickle_protocol=3)])
def test_ordinary_sharing_and_expansion_are_read(write, save):
    grid = torch.randn(1100, 1000) * (torch.rand(1100, 1000) < 0.01)
    content = {
        "tied": [X] * 50,
        "rows": [[0, "text"]] * 50,
        "mask": X.expand(10**5, 6),
        "coo": grid.to_sparse(),
        "hybrid": grid[:9].to_sparse(1),
        "csc": grid[:9].to_sparse_csc(),
        "blocks": grid[:8].to_sparse_bsr(2),
        "batch": torch.eye(3).expand(2, 3, 3).contiguous().to_sparse_csr(),
        "scalar": torch.tensor(2.0).to_sparse(),
        "conjugate": torch.tensor([1j]).conj(),
        "quantized": torch.quantize_per_tensor(X, 0.5, 0, torch.qint8),
    }
    content["itself"] = content
    Path("x").write_bytes(write(content))
    result = diff_runs("x", save("a", {"": content}))
    assert len(result.rows) == 159 and {row.status for row in result.rows} == {"equal"}


@pytest.mark.parametrize("order", "CF")
def test_a_compressed_array_of_several_windows(order, save, diff):
    x = np.zeros((3, 2**20 + 5), ">f4", order)
    x[2, -1] = 1
    np.savez_compressed("x.npz", x=x, words=np.array([["a", "b"], ["c", "d"]], order=order))
    x[1, 7] = 9
    done = diff("x.npz", save("a", {"x": x}))
    assert done.first["details"]["worst"]["at"] == [1, 7]
    assert done.first["details"]["reference"]["max"] == 1
    assert "[['a', 'b'], ['c', 'd']]" in json.dumps(done.rows["words"])


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.view(torch.float4_e2m1fn_x2),
        lambda x: x.view(torch.bits16),
        lambda x: x.untyped_storage(),
        lambda x: torch.nested.nested_tensor([x, x[:1]]),
    ],
)
def test_a_difference_in_an_unusual_value_is_found(convert):
    for name, last in (("a", 1), ("b", 2)):
        torch.save([convert(torch.tensor([0, last], dtype=torch.uint8))], name)
    assert diff_runs("a", "a").passed and not diff_runs("a", "b").passed


def test_the_files_that_macos_adds_to_a_folder_are_ignored():
    Path("m").mkdir()
    Path("m/model.safetensors").write_bytes(safetensors_bytes({"x": X}))
    Path("m/._model.safetensors").write_bytes(b"\0\5\x16\7")
    assert diff_runs("m", "m").passed


@pytest.fixture
def edited(save):
    """Compare a recording with a copy whose index has one replacement."""

    def edited(old, new):
        for folder in "ab":
            with record(None, folder):
                dump("x", X, layer=1, shard=0)
                dump("word", "text")
        index = Path("b/rank-0.jsonl")
        assert old in index.read_bytes()
        index.write_bytes(index.read_bytes().replace(old, new))
        return diff_runs("a", "b")

    return edited


@pytest.mark.parametrize(
    "old, new",
    [
        (b"\n", b"\n\n"),
        (b"\n", b"\r"),
        (b"\n", b"\r\n \t\r\n"),
        (b'{"format"', b'\n{"format"'),
        (b'{"format"', codecs.BOM_UTF8 + b'{"format"'),
        (b"true}\n", b"true}"),
        (b'{"end"', b'{"type": "summary", "steps": 1}\n{"end"'),
    ],
)
def test_an_index_as_an_editor_saves_it(edited, old, new):
    result = edited(old, new)
    assert result.passed and len(result.rows) == 2 and not result.notes


@pytest.mark.parametrize(
    "old, new, cause",
    [
        (b'size": 1', b'size": 10000000000', "line 1, `world_size` must be null or at most"),
        (b'"version": 1', b'"version": "1"', "line 1, `version` must be an integer"),
        (b'"name": "x"', b'"Name": "x"', "line 2 has no `name`"),
        (b'"tags"', b'"tag"', "2 has the field 'tag'. Did you mean 'tags'?"),
        (b'"placement"', b'"placment"', "Did you mean 'placement'?"),
        (b'"layer": "1"', b'"layer": [1]', "line 2, `tags` must be"),
        (b"[[0, 0]]", b"[" + b"[0, 0]," * 5000 + b"[0, 0]]", "line 2, `placement` must be"),
        (b"[6]", b"[0, 1" + b"0" * 30 + b"]", "impossible shape"),
        (b"[6]", b"[7]", "holds no tensor with the key, dtype and shape that line 2 gives"),
        (b"[6]", b"[" * 10**6, "line 2 cannot be read: it is nested too deep"),
        (b'"float32"', b'"float33"', "`dtype` must be a dtype of this torch, not 'float33'"),
        (b'"word",', b'"word", "name": "x",', "'name' is given twice"),
        (b'"word",', b'"word"', "line 3 cannot be read"),
        (b'{"end": true}', b"[]", "line 4 is not a JSON object"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_index_is_refused_with_its_line(edited, old, new, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        edited(old, new)


def test_a_note_on_many_absent_ranks_is_short(edited):
    [note] = edited(b'size": 1', b'size": 100000').notes
    assert note.endswith("9, 10 and 99,989 more of 100000.")


def mutated(data, rng):
    """Change a few places, favoring the bytes and numbers that encode sizes."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        new = rng.choice([b"\0", b"\xff" * 4, b"\xff\xff\xff\x7f", b"9" * 12, b"-", None, None])
        new = new or rng.randbytes(1)
        data[at : at + rng.choice([len(new), len(new), len(new), 0, 3])] = new
    return bytes(data)


def mutated_member(data, rng):
    """Keep the archive and its checksums valid, so that the change reaches the inner reader."""
    members = unzipped(data)
    name = rng.choice([name for name in members if name.endswith((".pkl", ".npy", "/1"))])
    members[name] = mutated(members[name], rng)
    return zipped(members.items(), rng.choice([zipfile.ZIP_STORED, DEFLATED]))


PLAIN = {"x": X.view(2, 3), "y": torch.arange(3)}


def mixed():
    return {"t": X.view(2, 3).T, "coo": X.to_sparse(), "csr": torch.eye(2).to_sparse_csr(), "n": 1}


SEEDS = {
    "safetensors": (lambda: safetensors_bytes(PLAIN), mutated),
    "npy": (lambda: written(np.save, X), mutated),
    "npz": (lambda: written(np.savez, **PLAIN), mutated),
    "compressed npz": (lambda: written(np.savez_compressed, **PLAIN), mutated),
    "npz member": (lambda: written(np.savez, **PLAIN, words=["a"]), mutated_member),
    "pt": (lambda: pt(PLAIN), mutated),
    "pt member": (lambda: pt(mixed()), mutated_member),
    "old pt": (lambda: old_pt(mixed()), mutated),
}


@pytest.mark.parametrize("kind", SEEDS)
def test_a_mutated_file_gets_a_verdict_or_a_refusal(kind, rounds=60):
    (make, mutate), rng = SEEDS[kind], random.Random(0)
    data, reports = make(), []
    Path("good").write_bytes(data)
    for _ in range(rounds):
        Path("bad").write_bytes(mutate(data, rng))
        for reference in ("good", "bad"):
            with contextlib.suppress(UsageError):
                reports.append(str(diff_runs(reference, "bad")))
    assert diff_runs("good", "good").passed and len(reports) < 2 * rounds
    assert all(re.search("^(OK|FAILED|NOTHING)", report, re.M) for report in reports)
