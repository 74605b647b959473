import contextlib
import copy
import dataclasses
import enum
import json
import resource
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import python
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from devtest import UsageError, diff_runs, dump, record


def lines(folder, rank=0):
    text = Path(folder, f"rank-{rank}.jsonl").read_text()
    return [line for line in map(json.loads, text.splitlines()) if "name" in line]


def recorded(folder, rank=0):
    """Read a recording as the manual says to, with the safetensors library alone."""
    values = []
    for line in lines(folder, rank):
        if "text" in line:
            values.append((line["name"], line["text"]))
            continue
        stored = load_file(f"{folder}/rank-{rank}.{line['file']:05d}.safetensors")[line["key"]]
        values.append(
            (line["name"], stored.view(getattr(torch, line["dtype"])).view(line["shape"]))
        )
    return values


def names(folder):
    return [line["name"] for line in lines(folder)]


def small_model():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))


def test_inputs_and_outputs_in_order_and_before_any_change_in_place():
    model, x = small_model(), torch.randn(8, 4)
    with record(model, "a"):
        y = model(x)
    model(x)
    values = dict(recorded("a"))
    inner = [f"{n}:{role}" for n in range(3) for role in ("input.0", "output")]
    assert list(values) == ["(model):input.0", *inner, "(model):output"]
    assert torch.equal(values["1:input.0"], model[0](x)) and values["1:input.0"].min() < 0
    assert values["1:output"].min() == 0 and torch.equal(values["(model):output"], y)
    assert len({line["key"] for line in lines("a")}) == 4
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_change_that_torch_does_not_see_is_recorded():
    x = torch.zeros(5)
    with record(None, "a"):
        dump("x", x)
        x.data[4] = 1
        dump("x", x)
    assert [value.sum() for _, value in recorded("a")] == [0, 1]


def test_nested_values_keywords_and_repeated_calls():
    @dataclasses.dataclass
    class Result:
        parts: dict
        nothing: None = None

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, x, *, mask):
            return Result({"y": [self.act(self.act(x)), "text", mask]})

    with record(model := Model(), "a"), torch.inference_mode():
        model(torch.ones(2), mask=torch.ones(2, dtype=torch.bool))
    assert [str(row.key) for row in diff_runs("a", "a").rows] == [
        *["(model):input.0", "(model):input.mask", "act:input.0", "act:output"],
        *["act:input.0 [call=1]", "act:output [call=1]"],
        *["(model):output.parts.y.0", "(model):output.parts.y.2"],
    ]


def test_every_dtype_and_layout():
    dtypes = "bool uint8 int16 bfloat16 float8_e4m3fn float8_e5m2fnuz float64 complex128 uint32"
    values = {name: (torch.rand(3) * 9).to(getattr(torch, name)) for name in dtypes.split()}
    grid = torch.randn(3, 5, dtype=torch.complex64)
    values |= {"conj": grid.conj().T, "gaps": grid.real[:1, 0], "empty": grid.real[:0]}
    values |= {"expanded": torch.ones(1).expand(4), "scalar": torch.tensor(2.5)}
    others = {"sparse": torch.eye(2).to_sparse(), "array": np.arange(3)[::-1], "n": 2**62 + 1}
    with record(None, "a"):
        dump("", values | others | {"x": 0.1, "s": "text", "none": None})
    back = dict(recorded("a"))
    for name, value in values.items():
        assert back[name].dtype == value.dtype and back[name].tolist() == value.tolist(), name
    assert [back[name].tolist() for name in (*others, "x")] == [
        *([[1, 0], [0, 1]], [2, 1, 0], 2**62 + 1, 0.1)
    ]
    assert (back["s"], back["none"]) == ("'text'", "None") and diff_runs("a", "a").passed


def test_gradients_are_autograds_and_come_in_order():
    model, x = small_model(), torch.randn(8, 4, requires_grad=True)
    with record(model, "a", gradients=True, only="*:grad*") as recording:
        for _ in range(2):
            model.zero_grad()
            x.grad = None
            model(x).square().sum().backward()
            recording.step()
    model(x).sum()
    values = recorded("a")
    first = dict(values[: len(values) // 2])
    assert [name for name in first if "grad_" in name] == [
        *["(model):grad_output", "2:grad_output", "2:grad_input.0", "1:grad_output"],
        *["1:grad_input.0", "0:grad_output", "0:grad_input.0", "(model):grad_input.0"],
    ]
    assert [line["step"] for line in lines("a")] == [0] * 12 + [1] * 12
    assert torch.equal(first["0:grad_input.0"], x.grad)
    assert torch.equal(first["1:grad_input.0"], first["1:grad_output"] * (model[0](x) > 0))
    assert all(torch.equal(first[f"{n}:grad"], p.grad) for n, p in model.named_parameters())
    assert not x._backward_hooks and not model[0].weight._backward_hooks


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    model, x = small_model(), torch.randn(8, 4, requires_grad=True)
    with record(model, "a", gradients=True):
        model(x).sum().backward()
    with record(model, "b", gradients=True):
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert (result := diff_runs("a", "b")).passed, result


def test_a_gradient_that_is_zero_in_theory_is_no_divergence():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)), torch.randn(64, 16)
    for folder, dtype in (("a", torch.float64), ("b", torch.float32)):
        with record(twin := copy.deepcopy(model).to(dtype), folder, gradients=True):
            twin(x.to(dtype)).sin().sum().backward()
    assert (result := diff_runs("a", "b")).passed, result


def test_filters_steps_and_tags():
    model = nn.Sequential(*(nn.Identity() for _ in range(11)))
    with record(model, "a", only=["1", "loss"], ignore="*:input", steps={1, 7}) as recording:
        for _ in range(3):
            dump("loss", model(torch.ones(())), name="n", layer=torch.tensor(3))
            recording.step()
        dump("loss", 1.0, step=7)
    keys = [str(row.key) for row in diff_runs("a", "a").rows]
    assert keys == ["1:output [step=1]", "loss [step=1 layer=3 name=n]", "loss [step=7]"]


def test_any_name_stays_inside_the_folder(tmp_path, save, diff):
    odd = ["../up", "a/b", "", "__metadata__", "a\nb\0\x1b[2J", "é\ud800", "x" * 9000, "A", "a"]
    save("in/a", dict.fromkeys(odd, 1))
    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*"))
    assert files == ["in/a/rank-0.00000.safetensors", "in/a/rank-0.jsonl"]
    done = diff("in/a", "in/a", "--html", "page.html")
    assert list(done.rows) == odd and done.text.isascii() and "\x1b" not in done.text


def test_a_recording_is_replaced_only_on_request(save):
    save("a", {"old": 1})
    save("a", {"old": 1}, rank=1)
    Path("a/notes.txt").touch()
    with pytest.raises(UsageError, match="overwrite=True"), record(None, "a"):
        pass
    assert names("a") == ["old"]
    save("a", {"new": 1})
    assert [row.key.name for row in diff_runs("a", "a").rows] == ["new"]
    assert Path("a/notes.txt").exists()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name", ["rank-0.jsonl", "rank-0.00000.safetensors", "rank-0.00001.safetensors"]
)
def test_a_file_that_only_has_a_recordings_name_is_kept(save, name, overwrite):
    if name == "rank-0.00001.safetensors":
        save("a", {"old": 1})
    Path("a").mkdir(exist_ok=True)
    if name.endswith("jsonl"):
        Path("a", name).write_text('{"step": 1, "loss": 0.5}\n')
    else:
        save_file({"weight": torch.ones(2)}, f"a/{name}")
    before = contents("a")
    with (
        pytest.raises(UsageError, match=f"{name} is not part of a recording"),
        record(None, "a", overwrite=overwrite),
    ):
        pass
    assert contents("a") == before


def test_overwriting_leaves_the_files_of_others(save):
    save("a", {"old": 1}, rank=2)
    others = ["rank-0.7.safetensors", "rank-00.00000.safetensors", "rank-1.jsonl"]
    for name in others:
        Path("a", name).write_text("A log.\n")
    save("a", {})
    assert contents("a").keys() == {*others, "rank-0.jsonl"}


@contextlib.contextmanager
def files_limited_to(size):
    """Make writes fail as on a full disk: what fits is written, and the rest is refused."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("large", [torch.ones(10**6), "text" * 10**6], ids=["tensor", "text"])
def test_a_full_disk_is_a_message_and_leaves_an_unfinished_recording(large):
    with record(None, "a"):
        dump("x", torch.ones(2))
        with pytest.raises(UsageError, match="Make room"), files_limited_to(100_000):
            dump("large", large)
        with pytest.raises(UsageError, match="Make room"):
            dump("later", 1)
    result = diff_runs("a", "a")
    assert result.rows[0].key.name == "x" and "unfinished" in result.notes[0]


@pytest.mark.parametrize("size", [10, 1000])
def test_a_disk_that_is_full_from_the_start_is_a_message(size):
    with pytest.raises(UsageError, match="Make room"), files_limited_to(size), record(None, "a"):
        dump("x", torch.ones(2))
    assert list(contents("a")) == ([] if size == 10 else ["rank-0.jsonl"])


def test_function_transforms_and_a_copy_made_meanwhile():
    model, x = nn.Linear(2, 3), torch.randn(2, 5)
    with record(model, "a", only="*:output"):
        twin = copy.deepcopy(model)
        torch.func.vmap(torch.func.grad(lambda x: model(x).sum()), in_dims=1)(x)
        twin(x.T)
    [(_, value)] = recorded("a")
    torch.testing.assert_close(value, twin(x.T))


def test_misuse():
    with record(None, "a"):
        for value, tags in [(object(), {}), (1, {"step": "x"}), (1, {"shard": "mean"})]:
            with pytest.raises(UsageError):
                dump("x", value, **tags)
    with pytest.raises(UsageError, match="Cannot record"), record(None, "a/rank-0.jsonl"):
        pass
    with pytest.raises(UsageError, match="not str"), record("b", "b"):
        pass
    dump("off", object(), step="never looked at")


def test_threads_and_more_tensors_than_one_file_holds():
    def work(thread):
        for number in range(400):
            dump(f"{thread}.{number}", torch.tensor([thread, number]))

    with record(None, "a"):
        threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    files = [load_file(path) for path in sorted(Path("a").glob("*.safetensors"))]
    assert len(files) == 2 and len(lines("a")) == 1200
    for line in lines("a"):
        assert "{}.{}".format(*files[line["file"]][line["key"]].tolist()) == line["name"]


def test_the_environment_turns_dump_on_and_a_kill_loses_nothing(tmp_path, save, diff):
    script = """
import os, signal, torch
from devtest import dump
dump("x", torch.arange(3)), dump("noise", 1), dump("y", 2.0)
os.kill(os.getpid(), signal.SIGKILL)
"""
    variables = {"DEVTEST_DUMP_DIR": "a", "DEVTEST_DUMP_IGNORE": "noise, other"}
    assert python(tmp_path, "-c", script, **variables).returncode == -9
    assert [name for name, _ in recorded("a")] == ["x", "y"]
    with open("a/rank-0.jsonl", "a") as index, open("a/rank-0.00000.safetensors", "a") as data:
        index.write('{"name": "z", "st'), data.write("half a tensor")
    done = diff("a", save("b", {"x": torch.arange(3), "y": 2.0}))
    assert done.status == 0 and "unfinished" in done.text


def test_version_1_opens_and_a_later_one_is_refused(save, diff):
    """These bytes are the format. They must never change."""
    header = b'{"0":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]}} '
    index = """\
{"format": "devtest-recording", "version": 1, "rank": 0, "world_size": 1, "unknown": 0}
{"name": "x", "step": 2, "time": 5, "tags": {"layer": "3"}, "placement": [[0, 0]], \
"dtype": "bfloat16", "shape": [2], "file": 0, "key": "0"}
{"unknown": 0}
{"name": "s", "step": 0, "time": 6, "text": "'word'"}
{"end": true}
"""
    Path("a").mkdir()
    Path("a/rank-0.jsonl").write_text(index)
    data = len(header).to_bytes(8, "little") + header + b"\x80\x3f\x00\xc0"
    Path("a/rank-0.00000.safetensors").write_bytes(data)
    with record(None, "b"):
        dump("x", torch.tensor([1.0, -2.0]), step=2, layer=3)
        dump("s", "word")
    assert diff("a", "b").text.endswith("\n\nOK (2 tensors: 2 equal)\n")
    Path("a/rank-0.jsonl").write_text(index.replace('"version": 1', '"version": 2'))
    assert (done := diff("a", "b")).status == 2 and "Upgrade" in done.text
    assert list(contents(save("a", {}))) == ["rank-0.jsonl"]


@pytest.mark.parametrize(
    "options", [{"steps": 3}, {"steps": iter([0])}, {"only": 3}, {"ignore": [nn.ReLU]}]
)
def test_a_bad_option_does_not_delete_the_old_recording(save, options):
    save("a", {"x": 1})
    with pytest.raises(UsageError, match="must be"), record(None, "a", overwrite=True, **options):
        pass
    assert [line["name"] for line in lines("a")] == ["x"]


def test_the_gradients_of_a_lazy_model_are_refused_in_time(save):
    recording = record(nn.LazyLinear(3), save("a", {"x": 1}), gradients=True, overwrite=True)
    with pytest.raises(UsageError, match="Run the model once"), recording:
        pass
    assert lines("a")


def test_non_numeric_values_are_kept_as_text(save):
    save("a", {"mode": enum.Enum("Mode", "DECODE").DECODE, "layers": range(3)})
    assert [line["text"] for line in lines("a")] == ["<Mode.DECODE: 1>", "range(0, 3)"]
