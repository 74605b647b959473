"""The residual update of stochastic depth: x[index] += alpha * scaling * source, in place."""

import torch
import triton
import triton.language as tl

from ...library.common import (
    INDICES,
    Draw,
    bounded,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)


def check(x, index, source, scaling=None, alpha=1.0):
    require(x.dim() == source.dim() == 2 and x.shape[1] == source.shape[1], "the widths differ")
    require(x.is_floating_point() and source.dtype == x.dtype, "the dtypes differ")
    require(index.shape == source.shape[:1] and index.dtype in INDICES, "expected a row each")
    require(((index >= 0) & (index < len(x))).all(), "an index is out of range")
    require(len(index.unique()) == len(index), "an index occurs twice")
    if scaling is not None:
        require(scaling.shape == x.shape[1:] and scaling.dtype == x.dtype, "bad scaling")
    require(abs(alpha) <= 1e6, "alpha is out of range")
    expanded = any(n > 1 and s == 0 for n, s in zip(x.shape, x.stride(), strict=True))
    require(not (expanded and x.numel()), "x must not be expanded")


def values(x, index, source, scaling=None, alpha=1.0):
    return bounded(x, source) and (scaling is None or bounded(scaling))


def reference(x, index, source, scaling=None, alpha=1.0):
    check(x, index, source, scaling, alpha)
    update = alpha * widen(source) * (1 if scaling is None else widen(scaling))
    x[index.long()] = (widen(x[index.long()]) + update).to(x.dtype)
    return x


@triton.jit
def add_kernel(
    X, INDEX, SOURCE, SCALING, alpha, rows, width, across, xr, xc, step, sr, sc,
    SCALED: tl.constexpr, BUG: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    r = (program // across * BR + tl.arange(0, BR))[:, None]
    c = (program % across * BC + tl.arange(0, BC))[None, :]
    inside = (r < rows) & (c < width)
    target = X + tl.load(INDEX + r * step, r < rows, other=0).to(tl.int64) * xr + c * xc
    update = tl.load(SOURCE + r * sr + c * sc, inside, other=0).to(tl.float32)
    if SCALED:
        update *= alpha * tl.load(SCALING + c, c < width, other=0).to(tl.float32)
    elif BUG != "alpha_needs_scaling":
        update *= alpha
    new = tl.load(target, inside, other=0).to(tl.float32) + update
    tl.store(target, new.to(X.dtype.element_ty), inside)


def make(bug, packed=False):
    def index_add(x, index, source, scaling=None, alpha=1.0):
        check(x, index, source, scaling, alpha)
        require_floats(x)
        if not source.numel():
            return x
        rows, width = source.shape
        if packed:
            index, source = index.contiguous(), source.contiguous()
        block = min(triton.next_power_of_2(width), 1024 if packed else 128)
        height = 2048 // block
        across = max(width // block, 1) if bug == "last_columns" else triton.cdiv(width, block)
        add_kernel[(triton.cdiv(rows, height) * across,)](
            x, index, source, None if scaling is None else scaling.contiguous(), float(alpha),
            rows, width, across, *x.stride(), 1 if bug == "index_stride" else index.stride(0),
            *source.stride(), scaling is not None, bug, height, block,
        )  # fmt: skip
        torch.autograd.graph.increment_version(x)
        return x

    return index_add


def kept(d, total, rows, width, scaled=True, alpha=1.0):
    index = torch.randperm(total, generator=d.generator)[:rows].to(d.device)
    scaling = d.normal(width) if scaled else None
    return d.normal(total, width), index, d.normal(rows, width), scaling, alpha


def samples(device, dtype):
    d = Draw(device, dtype)
    return [kept(d, 8, 5, 48, alpha=1.6), kept(d, 6, 3, 20, scaled=False)]


def sweep(d, n):
    return [kept(d, n + 2, n, 70, False, -0.5), kept(d, 4, 3, n, alpha=3.0), kept(d, 3, 0, n)]


def strided_index(d):
    return d.normal(8, 5), torch.arange(8, device=d.device)[::2], d.normal(4, 5)


BUGS = {
    "alpha_needs_scaling": ("option", witness(reference, lambda d: kept(d, 5, 3, 8, False, 2.0))),
    "last_columns": ("tail", witness(reference, lambda d: kept(d, 5, 3, 192))),
    "index_stride": ("stride", witness(reference, strided_index)),
}
CASES = family(
    "index_add",
    make,
    {"packed": make("", packed=True)},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, values),
    mutates=["x"],
    derivatives=0,
    device="cuda",
)
