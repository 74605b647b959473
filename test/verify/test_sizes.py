"""Problems are shrunk before they are allocated, and keep what they fix."""

import textwrap

import pytest
import torch

from devtest.verify.measurement import measure
from devtest.verify.models import reference_file
from devtest.verify.sizes import MAX_ELEMENTS, SizeSearch

TEMPLATE = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, *args):
        super().__init__()
        self.layer = {layer}

    def forward(self, x, *others):
        return {forward}

{constants}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return [{arguments}]
"""


@pytest.fixture
def problem(tmp_path):
    def write(constants, inputs, layer="None", arguments="", forward="self.layer(x)"):
        constants = textwrap.dedent(constants)
        (path := tmp_path / "problem.py").write_text(TEMPLATE.format_map(locals()))
        return reference_file(path)

    return write


def test_constants_are_named_and_replaced_where_they_are_written(problem):
    constants = """
        a = b = 1024 * 4
        c, d = 8, 2 ** 5
        shape: tuple = (a, 16, 0.5, True)
        twice = 2 * a
        c = 9
    """
    file = problem(constants, "torch.rand(c, 224)")
    assert file.constants == {
        "a": 4096,
        "c": 8,
        "d": 32,
        "shape[0]": 16,
        "twice[0]": 2,
        "c#2": 9,
        "get_inputs[0]": 224,
    }
    module = file.run({"a": 3, "shape[0]": 5, "get_inputs[0]": 7})
    assert (module.b, module.twice, module.shape) == (3, 6, (3, 5, 0.5, True))
    assert module.get_inputs()[0].shape == (9, 7)


def test_kernel_sizes_strides_and_groups_are_kept(problem):
    constants = "batch, channels, size, kernel, stride, groups = 2**20, 512, 4095, 11, 4, 16"
    arguments = "channels, channels, kernel, stride, 0, 1, groups"
    inputs = "torch.rand(batch, channels, size).cuda()"
    file = problem(constants, inputs, "nn.Conv1d(*args)", arguments)
    search = SizeSearch(file)
    sizes = search.smallest
    assert search.original == {"batch": 2**20, "channels": 512, "size": 4095}
    assert sizes["size"] % 2 == 1 and sizes["channels"] >= 2 * 16
    footprint = measure(file, sizes, "cpu")
    assert footprint.failure is None and footprint.elements <= 2**15
    assert search.enlarged(sizes) == [[sizes | {"channels": 512}]]
    larger = list(map(search.elements, search.alternatives()))
    assert larger == sorted(larger) and footprint.elements < larger[0] < larger[-1] <= MAX_ELEMENTS


def test_a_normalized_group_keeps_several_elements(problem):
    constants = "batch, features = 4096, 8192"
    file = problem(constants, "torch.rand(batch, features)", "nn.GroupNorm(512, features)")
    assert SizeSearch(file).smallest["features"] == 512 * 8


def test_sizes_that_must_be_equal_change_together(problem):
    constants = "batch, inner, outer = 1024, 8192, 8192"
    layer, forward = "nn.Linear(*args)", "self.layer(x) + x"
    search = SizeSearch(
        problem(constants, "torch.rand(batch, inner)", layer, "inner, outer", forward)
    )
    assert search.smallest["inner"] == search.smallest["outer"] <= 128
    assert search.enlarged(search.smallest) == [[search.smallest | {"inner": 512, "outer": 512}]]


def test_a_forward_pass_that_needs_data_is_shrunk_too(problem):
    forward = "x[x > x.mean().item()].sum() + x.unfold(1, 100, 1).sum()"
    file = problem("rows, columns = 2**16, 2**16", "torch.rand(rows, columns)", forward=forward)
    sizes = SizeSearch(file).smallest
    assert sizes["columns"] == 128 and sizes["rows"] <= 64


def test_the_bound_of_an_index_follows_its_size(problem):
    inputs = "torch.rand(batch, classes), torch.randint(0, classes, (batch,))"
    forward = "nn.functional.cross_entropy(x, *others)"
    file = problem("batch, classes = 32768, 4096", inputs, forward=forward)
    module = file.run(SizeSearch(file).smallest)
    assert torch.isfinite(module.Model()(*module.get_inputs())) and module.classes < 4096
