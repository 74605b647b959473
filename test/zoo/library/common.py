"""Helpers for building cases, inputs and witnesses."""

from types import SimpleNamespace

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32, torch.int64)
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
INF = float("inf")


def require(condition, message):
    if not condition:
        raise ValueError(message)


def require_floats(*tensors):
    require(all(t.dtype in FLOATS for t in tensors), "expected float32, float16 or bfloat16")


def bounded(*tensors, limit=1e15):
    """Tell whether all values are finite, and small enough to multiply in float32."""
    return all(bool((t.double().abs() <= limit).all()) for t in tensors)


def domain(check, values):
    """Build ``valid`` from a check that raises and a predicate on the values."""

    def valid(*args, **kwargs):
        try:
            check(*args, **kwargs)
        except ValueError:
            return False
        return bool(values(*args, **kwargs))

    return valid


def column_major(tensor):
    """Give the same values with the last two dims swapped in memory."""
    return tensor.mT.contiguous().mT


def widen(tensor):
    """Convert to float32, unless the tensor is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Draw:
    """A seeded source of tensors on one device."""

    def __init__(self, device, dtype=torch.float32):
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator).to(self.device, self.dtype)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_close(actual, expected):
    tolerance = TOLERANCE.get(expected.dtype, 0)
    torch.testing.assert_close(
        actual.detach().cpu(),
        expected.detach().cpu(),
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
    )


def assert_agrees(op, reference, args, wrt=(), make_grad=None):
    """Compare outputs, and the gradients of the arguments at the positions ``wrt``.

    The reference runs on CPU copies. ``make_grad`` maps an output to its incoming gradient.
    """
    ours = [a.detach() if torch.is_tensor(a) else a for a in args]
    theirs = [a.cpu().clone() if torch.is_tensor(a) else a for a in ours]
    for position in wrt:
        ours[position].requires_grad_()
        theirs[position].requires_grad_()
    actual, expected = as_tuple(op(*ours)), as_tuple(reference(*theirs))
    for a, e in zip(actual, expected, strict=True):
        assert_close(a, e)
    if not wrt:
        return
    grads = [
        make_grad(a) if make_grad else Draw(a.device, a.dtype).normal(*a.shape) for a in actual
    ]
    copies = [g.cpu().clone() for g in grads]
    actual = torch.autograd.grad(actual, [ours[i] for i in wrt], grads)
    expected = torch.autograd.grad(expected, [theirs[i] for i in wrt], copies)
    for a, e in zip(actual, expected, strict=True):
        assert_close(a, e)


def witness(reference, build, wrt=(), dtype=torch.float32, make_grad=None):
    """Give a function of a kernel and a device that compares on the input ``build(draw)``."""

    def run(op, device):
        assert_agrees(op, reference, build(Draw(device, dtype)), wrt, make_grad)

    return run


def family(name, make, others, bugs, samples, **options):
    """List the cases of one family.

    ``make(bug)`` builds the main kernel, which is right for an empty name. ``others`` maps names
    to further right kernels, and ``bugs`` maps names to pairs of a kind and a witness.
    """
    twin = make("")

    def case(label, op, kind, witness=None):
        return SimpleNamespace(
            name=f"{name}_{label}",
            is_bug=witness is not None,
            kind=kind,
            op=op,
            samples=samples,
            options={"dtypes": list(FLOATS), **options},
            witness=witness,
            twin=twin if witness else None,
        )

    rights = [case(label, op, "right") for label, op in {"main": twin, **others}.items()]
    return rights + [case(bug, make(bug), *details) for bug, details in bugs.items()]
