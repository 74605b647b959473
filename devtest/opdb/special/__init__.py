"""The functions of ``torch.special``."""

from devtest.opdb.special import bessel, gamma, polynomials, probability

OPS = [*probability.OPS, *gamma.OPS, *bessel.OPS, *polynomials.OPS]
