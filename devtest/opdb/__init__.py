"""Descriptions of torch's own operators, one file for each family."""

from devtest.opinfo.families import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from devtest.opinfo.info import OpInfo
from devtest.torch_names.scoped_settings import disable_gc

# So many new objects would set off a full collection, which takes as long as making them.
with disable_gc():
    import torch

from devtest.opdb import (
    arithmetic,
    binary,
    casts,
    choosing,
    comparison,
    creation,
    fft,
    fused,
    indexing,
    linalg,
    logic,
    matmul,
    nn,
    overwriting,
    powers,
    ranks,
    reductions,
    scans,
    scatter,
    searching,
    shape,
    sorting,
    special,
    statistics,
    unary,
)

op_db: list[OpInfo] = [
    *unary.OPS,
    *arithmetic.OPS,
    *powers.OPS,
    *binary.OPS,
    *fused.OPS,
    *comparison.OPS,
    *choosing.OPS,
    *logic.OPS,
    *special.OPS,
    *casts.OPS,
    *creation.OPS,
    *shape.OPS,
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
    *overwriting.OPS,
    *nn.OPS,
]

if torch.__version__ >= "2.14":  # It has only a stub for each of these, which raises.
    op_db = [op for op in op_db if op.name not in ("cholesky", "qr")]

for _op in op_db:
    _op.dtypes_verified_on = ("cpu",)

unary_ufuncs = [op for op in op_db if isinstance(op, UnaryUfuncInfo)]
binary_ufuncs = [op for op in op_db if isinstance(op, BinaryUfuncInfo)]
reduction_ops = [op for op in op_db if isinstance(op, ReductionOpInfo)]
