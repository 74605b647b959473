"""Error rates of ``assert_accurate`` beside ``assert_close``: python accuracy.py [--tuning]

The limits were chosen on the seeds and shapes of ``--tuning``. Without it, others are used.
Exits with 1 if a correct result of many elements is rejected.
"""

import collections
import itertools
import sys

import torch
import torch.nn.functional as F
from targets import check

import devtest

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
TUNING = range(2), ((1, 32), (1, 2048), (8, 16), (64, 8), (64, 256), (16, 4096))
FRESH = range(100, 104), ((1, 50), (1, 3000), (5, 24), (96, 12), (48, 384), (20, 6000))
EPS = 1e-5


def accumulator(x):
    return x.double() if x.dtype is torch.float64 else x.float()


def total(x):
    return x.sum(-1, keepdim=True)


def running(x):
    """Add strictly from left to right in x's own dtype, which torch.cumsum does not."""
    if x.dtype is not torch.bfloat16:
        return torch.from_numpy(x.numpy().cumsum(-1))
    return torch.stack(list(itertools.accumulate(x.unbind(-1))), -1)


def serial(x):
    return running(x)[..., -1:]


def blocked(x):
    return serial(torch.cat([total(block) for block in x.flip(-1).split(64, -1)], -1))


def layer_norm(x, add=total, correction=0, root=lambda variance: (variance + EPS).sqrt()):
    centred = x - add(x) / x.shape[-1]
    return centred / root(add(centred * centred) / (x.shape[-1] - correction))


def rms_norm(x, add=total, root=lambda square: (square + EPS).sqrt()):
    return x / root(add(x * x) / x.shape[-1])


def softmax(x, add=total):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / add(powers)


def logsumexp(x, add=total):
    peak = x.amax(-1, keepdim=True)
    return peak + add((x - peak).exp()).log()


def weights(x):
    """Return the other factor of a product, in values that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(x.shape[-1])
    return (torch.randint(-127, 128, (8, x.shape[-1]), generator=generator) / 128).to(x.dtype)


def matmul(x, add=total):
    return add(x[:, None] * weights(x)).squeeze(-1)


# For each operator: torch's kernel, and a formula that takes the way to add.
OPERATORS = {
    "sum": (total, lambda x, add=total: add(x)),
    "mean": (lambda x: x.mean(-1, keepdim=True), lambda x, add=total: add(x) / x.shape[-1]),
    "matmul": (lambda x: x @ weights(x).T, matmul),
    "softmax": (lambda x: x.softmax(-1), softmax),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[-1:], eps=EPS), layer_norm),
    "rms_norm": (lambda x: F.rms_norm(x, x.shape[-1:], eps=EPS), rms_norm),
    "logsumexp": (lambda x: x.logsumexp(-1, keepdim=True), logsumexp),
    "cumsum": (lambda x: x.cumsum(-1), None),
}


def correct(name, x):
    kernel, formula = OPERATORS[name]
    wide = accumulator(x)
    yield "torch's kernel", kernel(x)
    yield "rounded twice", accumulator((kernel(wide) * 0.7).to(x.dtype)) / 0.7
    if formula:
        yield "serial", formula(wide, serial)
        yield "reversed blocks", formula(wide, blocked)
    else:
        yield "serial", running(wide)


def wrong(name, x):
    kernel, formula = OPERATORS[name]
    wide = accumulator(x)
    right = kernel(wide)
    yield "scaled by 1.01", right * 1.01
    yield "scaled by 1.001", right * 1.001
    if x.itemsize == 2:
        nearest = right.to(x.dtype)
        inward = nearest.nextafter(torch.zeros_like(nearest))
        yield "output truncated", torch.where(nearest.abs() > right.abs(), inward, nearest)
    elif x.itemsize == 4:
        yield "tf32 inputs", kernel(((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(x.dtype))
    else:
        yield "computed in float32", kernel(x.float())
    narrow = {2: x.dtype, 4: torch.float16, 8: torch.float32}[x.itemsize]
    if not formula:
        yield "narrow accumulator", running(x.to(narrow))
        return
    yield "narrow accumulator", formula(wide, lambda t: serial(t.to(narrow)).to(t.dtype))
    yield "last element dropped", formula(wide, lambda t: total(t[..., :-1]))
    yield "first element doubled", formula(wide, lambda t: total(t) + t[..., :1])
    if name.endswith("norm"):
        yield "eps outside the root", formula(wide, root=lambda square: square.sqrt() + EPS)
    if name == "layer_norm":
        yield "unbiased variance", formula(wide, correction=1)


def inputs(seeds, shapes, dtype):
    for seed, shape in itertools.product(seeds, shapes):
        torch.manual_seed(seed * 10_000 + shape[1])
        draw = torch.rand if seed % 2 else torch.randn
        yield draw(shape, dtype=torch.float64).to(dtype)


def rejects(judge, *args, **kwargs):
    try:
        judge(*args, **kwargs)
    except AssertionError:
        return True
    return False


def measure(seeds, shapes, dtype):
    """Count the runs, and the rejections of each judge, by correctness and kind."""
    counts = collections.defaultdict(lambda: torch.zeros(4, dtype=torch.int64))
    for x, name in itertools.product(inputs(seeds, shapes, dtype), OPERATORS):
        exact = OPERATORS[name][0](x.double())
        for group in (correct, wrong):
            for kind, result in group(name, x):
                result = result.to(dtype)
                if group is wrong and torch.equal(result, exact.to(dtype)):
                    continue  # The fault left no trace in this dtype.
                verdicts = [
                    rejects(devtest.assert_accurate, result, exact),
                    rejects(devtest.assert_accurate, result, exact, terms=x.shape[-1]),
                    rejects(devtest.assert_close, result, exact.to(dtype)),
                ]
                if group is correct and any(verdicts[:2]):
                    print(f"  rejected: {name}, {kind}, {tuple(x.shape)}, {verdicts[:2]}")
                size = "one element" if result.numel() == 1 else "many elements"
                for key in ("all", kind if group is wrong else size):
                    counts[group.__name__, key] += torch.tensor([1, *verdicts])
    return counts


def main():
    torch.set_num_threads(1)
    seeds, shapes = TUNING if "--tuning" in sys.argv else FRESH
    alarms = 0
    for dtype in DTYPES:
        print(f"\n{dtype!s:<34}{'runs':>8}{'default':>8}{'terms=':>8}{'close':>8}   (rejections)")
        counts = measure(seeds, shapes, dtype)
        for (group, kind), row in sorted(counts.items()):
            print(f"{group:<9}{kind:<25}" + "".join(f"{n:8}" for n in row.tolist()))
        alarms += int(counts["correct", "many elements"][1:3].max())
    return check("\nCorrect results of many elements rejected", alarms, at_most=0, unit="")


if __name__ == "__main__":
    sys.exit(not main())
