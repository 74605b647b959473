"""Linear algebra: ``torch.linalg``, and the older functions that it has replaced."""

from devtest.opdb.linalg import functions, norms, orthogonal, solving, spectra, triangular

OPS = [*norms.OPS, *solving.OPS, *functions.OPS, *triangular.OPS, *orthogonal.OPS, *spectra.OPS]
