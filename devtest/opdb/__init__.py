"""Descriptions of torch's own operators, one file for each family."""

from devtest.opdb import (
    binary,
    fft,
    indexing,
    linalg,
    matmul,
    nn,
    ranks,
    reductions,
    scans,
    scatter,
    searching,
    sorting,
    statistics,
    unary,
)
from devtest.opinfo.elementwise import BinaryUfuncInfo, UnaryUfuncInfo
from devtest.opinfo.info import OpInfo
from devtest.opinfo.reduction import ReductionOpInfo

op_db: list[OpInfo] = [
    *unary.OPS,
    *binary.OPS,
    *reductions.OPS,
    *statistics.OPS,
    *ranks.OPS,
    *scans.OPS,
    *sorting.OPS,
    *searching.OPS,
    *matmul.OPS,
    *linalg.OPS,
    *fft.OPS,
    *indexing.OPS,
    *scatter.OPS,
    *nn.OPS,
]

for _op in op_db:
    _op.dtypes_verified_on = ("cpu",)

unary_ufuncs = [op for op in op_db if isinstance(op, UnaryUfuncInfo)]
binary_ufuncs = [op for op in op_db if isinstance(op, BinaryUfuncInfo)]
reduction_ops = [op for op in op_db if isinstance(op, ReductionOpInfo)]
