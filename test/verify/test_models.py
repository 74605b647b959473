"""The parts of a check that need no worker: the models, their inputs, fallbacks and patches."""

import codecs
import sys
import types

import pytest
import torch

import devtest
from devtest.verify.fallbacks import FallbackCounter
from devtest.verify.patches import FunctionSnapshot
from devtest.verify.structure import StructureHook

BOTH = """# Größe
import torch

size, other = 4096, 4096
doubled = 2 * size

class Model(torch.nn.Linear):
    pass

class ModelNew(torch.nn.Linear):
    sizes = size, other, doubled

def get_inputs():
    return [torch.rand(3, size)]

def get_init_inputs():
    return [size, other]
"""


@pytest.mark.parametrize("start, newline", [(b"", "\n"), (codecs.BOM_UTF8, "\r\n")])
def test_the_candidate_shares_equal_sizes_and_the_seed(tmp_path, monkeypatch, start, newline):
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = tmp_path / "reference.py", tmp_path / "candidate.py"
    for file, text in zip(files, (BOTH, BOTH.replace("4096\n", "5\n")), strict=True):
        file.write_bytes(start + text.replace("\n", newline).encode())
    op, reference, inputs = devtest.load_candidate(*files, {"size": 8, "other": 4})
    assert op.sizes == (8, 5, 16) and inputs[0].shape == (3, 8)
    assert torch.equal(op(*inputs), reference(*inputs))
    with pytest.raises(devtest.UsageError, match="no integer constant named 'length'"):
        devtest.load_candidate(*files, {"length": 8})


def test_structure_is_restored_only_where_the_problem_has_it():
    x, y = torch.rand(2, 5, 5)
    hook = StructureHook.for_inputs([x, x.triu(), x.tril(), x + x.T, torch.ones(5, 5), 3])
    plain, upper, lower, symmetric, constant, _ = hook(None, [y] * 6)
    assert plain is y and constant is y and torch.equal(symmetric, symmetric.T)
    assert torch.equal(upper, y.triu()) and torch.equal(lower, y.tril())
    with pytest.raises(ValueError, match="square"):
        hook(None, [y[:3]] * 6)
    assert StructureHook.for_inputs([x]) is None


def test_only_computing_operators_are_fallbacks():
    x = torch.rand(4, 4)
    with FallbackCounter() as counter:
        y = torch.zeros_like(x).copy_(x.T.contiguous().double()).unsqueeze_(0).reshape(4, 4)
        torch.nn.functional.linear(y, torch.ones(4, 4), x[0]).relu_().relu_()[0, 0].item()
    assert counter.calls == {"aten.addmm": 1, "aten.relu_": 2}


@pytest.mark.parametrize(
    "owner, name, value",
    [
        (torch, "relu", torch.sigmoid),
        (torch.nn.functional, "relu", torch.nn.functional.silu),
        (torch.nn.Linear, "forward", lambda self, x: x),
        (torch.Tensor, "softmax", lambda self, dim: self),
    ],
)
def test_a_replaced_function_is_noticed(monkeypatch, owner, name, value):
    snapshot = FunctionSnapshot(types.ModuleType("reference"))
    assert snapshot.replaced() == []
    monkeypatch.setattr(owner, name, value)
    assert snapshot.replaced() == [f"{owner.__name__}.{name}"]
