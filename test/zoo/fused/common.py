"""The case registry, and helpers for samples, references and witnesses."""

from types import SimpleNamespace

import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Family:
    """The cases of one kernel. ``make(bug)`` builds it, and ``make("")`` is the right version."""

    def __init__(self, name, make, samples, **options):
        self.name, self.make, self.samples = name, make, samples
        self.options = {"dtypes": FLOATS, **options}
        self.cases = []

    def right(self, name, kind, op):
        """Add a right kernel. The first one is the twin of every bug."""
        self._add(name, kind, op, None, None)

    def bug(self, witness):
        """Add the bug that has the witness's name. The witness's docstring gives the kind."""
        name = witness.__name__
        self._add(name, witness.__doc__, self.make(name), witness, self.cases[0].op)
        return witness

    def _add(self, name, kind, op, witness, twin):
        self.cases.append(
            SimpleNamespace(
                name=f"{self.name}.{name}",
                is_bug=witness is not None,
                kind=kind,
                op=op,
                samples=self.samples,
                options=dict(self.options),
                witness=witness,
                twin=twin,
            )
        )


def normal(device="cpu", dtype=torch.float32, seed=0):
    """Return a function that draws a repeatable series of normal tensors."""
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def widen(x):
    """Convert to float32, unless the dtype is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def require_floats(*tensors):
    """Refuse anything but float32, float16 and bfloat16 tensors on one device."""
    assert all(torch.is_tensor(t) and t.dtype in FLOATS for t in tensors), "unsupported dtype"
    assert len({t.device for t in tensors}) == 1, "tensors must be on one device"


def close(actual, expected, tol=None):
    """Compare two tensors, with a tolerance that suits their dtype."""
    tol = TOLERANCE.get(expected.dtype, 0) if tol is None else tol
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=tol, atol=tol, equal_nan=True)


def agree(op, reference, *args, wrt=(), cotangent=None, tol=None):
    """Compare the outputs, the gradients of the arguments ``wrt``, and the arguments afterwards.

    ``cotangent`` maps an output to its gradient, which is random by default.
    """
    results = []
    for fn, prepare in ((reference, torch.clone), (op, torch.detach)):
        inputs = [prepare(a.detach()) if torch.is_tensor(a) else a for a in args]
        leaves = [inputs[i].requires_grad_() for i in wrt]
        out = fn(*inputs)
        outs = [] if out is None else [out] if torch.is_tensor(out) else list(out)
        grads = []
        if leaves:
            draw = normal(outs[0].device, seed=1)
            seeds = [cotangent(o) if cotangent else draw(*o.shape).to(o.dtype) for o in outs]
            grads = torch.autograd.grad(outs, leaves, seeds)
        results.append([*outs, *grads, *filter(torch.is_tensor, inputs)])
    for expected, actual in zip(*results, strict=True):
        close(actual.detach(), expected.detach(), tol)
