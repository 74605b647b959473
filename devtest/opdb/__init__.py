"""The ``OpInfo`` entries for torch's own operators, with one file for each family.

Entries are written with the helpers in ``shorthand``. Their references use NumPy and SciPy, and
never call torch.
"""

import torch

from devtest.opdb import (
    arithmetic,
    binary,
    casts,
    comparison,
    creation,
    fft,
    indexing,
    linalg,
    logic,
    masked,
    masked_writes,
    matmul,
    nn,
    order_statistics,
    powers,
    reductions,
    scaled_matmul,
    scans,
    scatter,
    searching,
    selection,
    shape,
    sorting,
    sparse,
    special,
    statistics,
    ternary,
    unary,
)
from devtest.opdb.gradcheck_limits import declare_gradcheck_limits
from devtest.opdb.seeding import make_repeatable
from devtest.opinfo.families import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from devtest.opinfo.info import OpInfo

op_db: list[OpInfo] = [
    *unary.OPS,
    *arithmetic.OPS,
    *powers.OPS,
    *binary.OPS,
    *ternary.OPS,
    *comparison.OPS,
    *selection.OPS,
    *logic.OPS,
    *special.OPS,
    *casts.OPS,
    *creation.OPS,
    *shape.OPS,
    *reductions.OPS,
    *statistics.OPS,
    *order_statistics.OPS,
    *scans.OPS,
    *masked.OPS,
    *sorting.OPS,
    *searching.OPS,
    *matmul.OPS,
    *scaled_matmul.OPS,
    *sparse.OPS,
    *linalg.OPS,
    *fft.OPS,
    *indexing.OPS,
    *scatter.OPS,
    *masked_writes.OPS,
    *nn.OPS,
]

if torch.__version__ >= "2.14":  # From this release, these two are stubs that raise.
    op_db = [op for op in op_db if op.name not in ("cholesky", "qr")]

for _op in op_db:
    _op.dtypes_verified_on, _op._is_in_database = ("cpu",), True
    make_repeatable(_op)
    declare_gradcheck_limits(_op)

unary_ufuncs = [op for op in op_db if isinstance(op, UnaryUfuncInfo)]
binary_ufuncs = [op for op in op_db if isinstance(op, BinaryUfuncInfo)]
reduction_ops = [op for op in op_db if isinstance(op, ReductionOpInfo)]
