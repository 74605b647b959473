"""Rotary position embedding of (..., time, dim), as a module that caches its tables."""

import copy

import torch
from torch import nn

from ..common import Family, agree, normal, widen

DIM = 16
MAX_POSITIONS = 1 << 20


def tables(positions):
    """The cosines and sines, in float32."""
    steps = torch.arange(0, DIM, 2, dtype=torch.float32, device=positions.device)
    angles = positions.float()[:, None] * 10000.0 ** (-steps / DIM)
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x, cos, sin):
    first, second = widen(x).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def check(x, offset):
    assert x.is_floating_point() and x.ndim >= 2 and x.shape[-1] == DIM, "bad input"
    assert isinstance(offset, int), "the offset must be an integer"
    assert 0 <= offset <= MAX_POSITIONS - x.shape[-2], "positions out of range"


class Reference(nn.Module):
    def forward(self, x, offset=0):
        return rotate(x, *tables(torch.arange(offset, offset + x.shape[-2], device=x.device)))


class GrowingRotary(nn.Module):
    """Keeps a table from position 0, and extends it on demand."""

    def __init__(self, bug):
        super().__init__()
        self.bug, self.table = bug, None

    def build(self, length, x):
        positions = torch.arange(max(length, 512), device=x.device)
        if self.bug == "narrow_positions":
            positions = positions.to(x.dtype)
        table = tables(positions)
        return table.to(x.dtype) if self.bug == "table_keeps_first_dtype" else table

    def forward(self, x, offset=0):
        check(x, offset)
        end = offset + x.shape[-2]
        needed = x.shape[-2] if self.bug == "growth_ignores_offset" else end
        if self.table is None or self.table.shape[1] < needed or self.table.device != x.device:
            if self.bug == "inference_table":
                self.table = self.build(needed, x)
            else:
                with torch.inference_mode(False):
                    self.table = self.build(needed, x)
        return rotate(x, *self.table[:, offset:end])


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, table):
        ctx.table = table
        return rotate(x, *table)

    @staticmethod
    def backward(ctx, dy):
        cos, sin = ctx.table
        return rotate(dy, cos, -sin), None


class WindowRotary(nn.Module):
    """Keeps the table of the last call only. The backward is the inverse rotation."""

    def __init__(self):
        super().__init__()
        self.key = self.table = None

    def forward(self, x, offset=0):
        check(x, offset)
        key = offset, x.shape[-2], x.device
        if key != self.key:
            with torch.inference_mode(False):
                self.table = tables(torch.arange(offset, offset + x.shape[-2], device=x.device))
            self.key = key
        return Rotate.apply(x, self.table)


def samples(device, dtype):
    draw = normal(device, dtype)
    return [(draw(2, 3, 10, DIM), 0), (draw(4, 2, 5, DIM), 7)]


def fresh(op):
    op = copy.deepcopy(op)
    op.table = None
    return op


family = Family("rotary", GrowingRotary, samples, torch_ref=Reference(), device="cpu")
family.right("growing", "a table that grows", GrowingRotary(""))
family.right("window", "the table of the last call", WindowRotary())


@family.bug
def narrow_positions(op):
    """Positions are rounded to the input dtype."""
    agree(fresh(op), Reference(), normal(dtype=torch.bfloat16)(1, 300, DIM))


@family.bug
def table_keeps_first_dtype(op):
    """The table stays in the dtype of the first call."""
    op, x = fresh(op), normal()(2, 9, DIM)
    op(x.bfloat16())
    agree(op, Reference(), x)


@family.bug
def growth_ignores_offset(op):
    """The table is sized by the length, without the offset."""
    agree(fresh(op), Reference(), normal()(2, 1, DIM), 600)


@family.bug
def inference_table(op):
    """A table built in inference mode breaks later training."""
    op, x = fresh(op), normal()(2, 9, DIM)
    with torch.inference_mode():
        op(x)
    agree(op, Reference(), x, wrt=[0])
