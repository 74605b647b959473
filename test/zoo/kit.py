"""Simulated memory access, the forms that a kernel takes, and the making of cases."""

import math
from functools import partial
from types import SimpleNamespace

import torch
from torch.autograd.function import once_differentiable

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def randn(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def widen(*tensors):
    """The tensors in the dtype that a kernel accumulates in."""
    wide = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
    return [t.to(wide) for t in tensors]


def load(t, strides=None, offset=None):
    """Read t through a pointer, as dense by default. Addresses wrap inside its own storage."""
    if t.numel() == 0:
        return t
    if strides is None:
        strides = [math.prod(t.shape[i + 1 :]) for i in range(t.dim())]
    address = torch.tensor(t.storage_offset() if offset is None else offset)
    for size, stride in zip(t.shape, strides, strict=True):
        address = address.unsqueeze(-1) + stride * torch.arange(size)
    length = t.untyped_storage().nbytes() // t.element_size()
    return t.detach().as_strided((length,), (1,), 0)[address % length]


def spread(t):
    """The same values, with a gap after each."""
    return torch.stack([t, torch.zeros_like(t)], -1)[..., 0]


def lanes(n):
    """The width of the power-of-two block that holds n elements."""
    return 1 << max(n - 1, 0).bit_length()


def require(condition, message):
    if not condition:
        raise ValueError(message)


def below(limit, *tensors):
    """Whether every finite value is small enough for a float32 accumulator."""
    return all(bool((t.double().nan_to_num(0, 0, 0).abs() < limit).all()) for t in tensors)


def strict(op):
    """An op that refuses non-contiguous tensors and mixed floating dtypes."""

    def checked(*args):
        tensors = [a for a in args if torch.is_tensor(a)]
        if not all(t.is_contiguous() for t in tensors):
            raise RuntimeError("inputs must be contiguous")
        if len({t.dtype for t in tensors if t.is_floating_point()}) > 1:
            raise TypeError("inputs must have the same dtype")
        return op(*args)

    return checked


def _autograd(backward):
    """Hooks for backward(grad, *args), which gives the leading arguments' gradients."""

    def setup(ctx, inputs, output):
        ctx.save_for_backward(*(a for a in inputs if torch.is_tensor(a)))
        ctx.options = [a for a in inputs if not torch.is_tensor(a)]

    def differentiate(ctx, grad):
        args = (*ctx.saved_tensors, *ctx.options)
        grads = [g.to(a.dtype) for g, a in zip(backward(grad, *args), args, strict=False)]
        return (*grads, *[None] * (len(args) - len(grads)))

    return setup, differentiate


def function(forward, backward, once=False):
    setup, differentiate = _autograd(backward)
    methods = {
        "forward": lambda *args: forward(*args),
        "setup_context": setup,
        "backward": once_differentiable(differentiate) if once else differentiate,
    }
    methods = {name: staticmethod(method) for name, method in methods.items()}
    return type("Kernel", (torch.autograd.Function,), methods).apply


def custom_op(name, schema, forward, fake, backward=None):
    op = torch.library.custom_op(
        f"devtest_zoo::{name}", lambda *args: forward(*args), mutates_args=(), schema=schema
    )
    op.register_fake(lambda *args: fake(*args))
    if backward:
        setup, differentiate = _autograd(backward)
        op.register_autograd(differentiate, setup_context=setup)
    return op


class Kernel:
    """One kernel's cases. Its three correct versions come first, led by one in plain torch ops.

    forward, backward and fake take the name of a bug first. With a schema they make a custom op,
    and without one an autograd.Function.
    """

    def __init__(self, name, ref, samples, valid, forward, backward, fake=None, schema=None):
        self.name, self.schema, self.cases = name, schema, []
        self.parts = forward, backward, fake
        self.shared = {"ref": ref, "samples": samples, "valid": valid, "dtypes": FLOATS}

    def _build(self, bug):
        forward, backward, fake = (part and partial(part, bug) for part in self.parts)
        if self.schema:
            return custom_op(f"{self.name}_{bug}", self.schema, forward, fake, backward)
        return function(forward, backward)

    def _add(self, name, op, **fields):
        name = f"{self.name}_{name}"
        self.cases.append(SimpleNamespace(name=name, op=op, kernel=self, **self.shared, **fields))

    def correct(self, name, op=None):
        """Add a correct version: op, or else the kernel with no bug switched on."""
        self._add(name, op or self._build(name), is_bug=False, kind="correct")

    def bug(self, name, kind, witness, shows="value"):
        """Add a bug, which shows in the given way on the arguments that witness() returns."""
        self._add(name, self._build(name), is_bug=True, kind=kind, witness=witness, shows=shows)
