"""Linear algebra: ``torch.linalg``, and the older functions that it has replaced."""

from devtest.opdb.linalg import (
    eig_svd,
    factorizations,
    low_rank,
    matrix_functions,
    norms,
    qr,
    solvers,
)

OPS = [
    *norms.OPS,
    *solvers.OPS,
    *matrix_functions.OPS,
    *factorizations.OPS,
    *qr.OPS,
    *eig_svd.OPS,
    *low_rank.OPS,
]
