"""An exponential moving average of a parameter, updated in place."""

import torch

from ...library.common import Draw, bounded, column_major, domain, family, require, widen, witness

CHUNK = 2048


def check(average, param, decay):
    require(average.shape == param.shape, "the shapes differ")
    require(average.is_floating_point() and param.is_floating_point(), "expected floats")
    require(0 <= decay <= 1, "decay is out of range")
    expanded = any(n > 1 and s == 0 for n, s in zip(average.shape, average.stride(), strict=True))
    require(not (expanded and average.numel()), "average must not be expanded")


def reference(average, param, decay):
    check(average, param, decay)
    return average.copy_(decay * widen(average) + (1 - decay) * widen(param))


def make(bug):
    @torch.no_grad()
    def update(average, param, decay):
        check(average, param, decay)
        if bug == "decay_in_half" and param.element_size() == 2:
            decay = param.new_tensor(decay).item()
        flat, fresh = average.reshape(-1), param.reshape(-1)
        chunks = max(len(flat) // CHUNK, 1) if bug == "last_chunk" else -(-len(flat) // CHUNK)
        for chunk in range(chunks):
            part = slice(chunk * CHUNK, (chunk + 1) * CHUNK)
            flat[part] = decay * widen(flat[part]) + (1 - decay) * widen(fresh[part])
        if bug != "updates_copy" and flat.data_ptr() != average.data_ptr():
            average.copy_(flat.view(average.shape))
        return average

    return update


@torch.no_grad()
def in_double(average, param, decay):
    """Do the whole update at once in float64."""
    check(average, param, decay)
    return average.copy_((param.double() * (1 - decay)).add_(average.double(), alpha=decay))


def samples(device, dtype):
    d = Draw(device, dtype)
    return [(d.normal(6, 10), d.normal(6, 10), 0.9), (d.normal(17), d.normal(17), 0.99)]


def sweep(d, n):
    return [(d.normal(n, 37), d.normal(n, 37) * 100, decay) for decay in (0.0, 0.999, 1.0)]


BUGS = {
    "last_chunk": ("tail", witness(reference, lambda d: (d.normal(3000), d.normal(3000), 0.9))),
    "updates_copy": (
        "stride",
        witness(reference, lambda d: (column_major(d.normal(4, 6)), d.normal(4, 6), 0.9)),
    ),
    "decay_in_half": (
        "dtype",
        witness(
            reference, lambda d: (d.normal(9) * 0, d.normal(9) * 500, 0.999), dtype=torch.bfloat16
        ),
    ),
}
CASES = family(
    "ema",
    make,
    {"in_double": in_double},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda average, param, decay: bounded(average, param)),
    mutates=["average"],
    derivatives=0,
)
