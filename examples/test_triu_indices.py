"""Operator tests as declarations: ``setUp`` says what goes in, and what must come out.

Try ``python test_triu_indices.py -v``, then ``--device sim`` or ``TestBelowTheDiagonal``.
"""

import numpy as np
import torch

from devtest import OpTest, parametrize, run_tests


def upper_triangle(row, col=None, offset=0):
    """``torch.triu_indices`` for a matrix that is square unless ``col`` is given."""
    return torch.triu_indices(row, row if col is None else col, offset)


class TestTriuIndices(OpTest):
    def setUp(self):
        self.op_type = "triu_indices"
        self.init_config()
        row, col, offset = (self.attrs.get(key) for key in ("row", "col", "offset"))
        self.outputs = {"out": np.stack(np.nonzero(np.triu(np.ones((row, col or row)), offset)))}

    def init_config(self):
        self.attrs = {"row": 3, "col": 5, "offset": 0}

    def test_output(self):
        self.check_output()  # Eagerly, under torch.compile, and exported.


class TestBelowTheDiagonal(TestTriuIndices):
    def init_config(self):
        self.attrs = {"row": 5, "col": 3, "offset": -2}


class TestAboveTheDiagonal(TestTriuIndices):
    def init_config(self):
        self.attrs = {"row": 3, "col": 5, "offset": 3}


class TestEmptyMatrix(TestTriuIndices):
    def init_config(self):
        self.attrs = {"row": 0, "col": 0, "offset": 0}


class TestSquareByDefault(TestTriuIndices):
    def init_config(self):
        self.op_type = upper_triangle
        self.attrs = {"row": 5, "offset": 1}


class TestBadArguments(OpTest):
    op_type = "triu_indices"

    @parametrize("name", ["row", "col", "offset"])
    def test_must_be_an_integer(self, name):
        self.attrs = {"row": 3, "col": 3, "offset": 0, name: 1.5}
        self.check_error(TypeError, name)

    @parametrize("name", ["row", "col"])
    def test_must_not_be_negative(self, name):
        self.attrs = {"row": 3, "col": 3, name: -2}
        self.check_error(RuntimeError, f"{name} must be non-negative")


class TestTriu(OpTest):
    """The same triangle as an operator with an input, and so with a gradient."""

    def setUp(self):
        x = np.random.randn(3, 5).astype(np.float32)
        self.op_type = "triu"
        self.inputs = {"x": x}
        self.attrs = {"diagonal": 1}
        self.outputs = {"out": np.triu(x, 1)}

    def test_output(self):
        self.check_output()

    def test_gradient(self):
        self.check_grad(["x"], "out")


if __name__ == "__main__":
    run_tests()
