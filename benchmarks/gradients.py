"""``devtest.gradcheck`` beside torch's full mode: python gradients.py [speed | verdicts]

``speed`` times both at 1,000 elements. ``verdicts`` compares them on mutants of a backward.
Exits with 1 if a target is missed.
"""

import collections
import itertools
import sys
import time

import torch
from targets import check

import devtest

DTYPES = (torch.float64, torch.complex128)
SEEDS_AND_SIZES = ((300, 5), (301, 24), (302, 100), (303, 300))
ATOL, RTOL = 1e-5, 1e-3


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    return Function.apply


def linear(true, claimed):
    return with_backward(lambda x: true @ x, lambda grad: claimed.mH @ grad)


def of_first(fn):
    return lambda x, y: fn(x)


def jacobians(size, dtype):
    dense = torch.randn(size, size, dtype=dtype)
    yield dense
    yield dense * 1e-3
    yield dense * 100 * (torch.rand(size, size) < 0.5)
    yield dense[:1]
    yield dense[0].diag()
    yield (dense[0] * torch.logspace(-4, 4, size)).diag()


def nudged(true, position, share, base=None):
    """Return ``base`` with one entry off from ``true`` by this share of the tolerance."""
    claimed = (true if base is None else base).clone()
    entry = true.flatten()[position]
    claimed.view(-1)[position] = entry + share * (ATOL + RTOL * entry.abs())
    return claimed


def mutants(true):
    """Yield the kind of each fault, and a function of two inputs that has it."""
    sizes = true.abs().flatten() + 1e-12 * torch.rand(true.numel())
    anywhere = int(torch.randint(true.numel(), ()))
    claims = {
        "correct": true,
        "one entry at 0.9 of the limit": nudged(true, anywhere, 0.9),
        "one entry at 1.1 of the limit": nudged(true, anywhere, 1.1),
        "the largest entry at 1.1": nudged(true, sizes.argmax(), 1.1),
        "the smallest entry at 1.1": nudged(true, sizes.argmin(), -1.1),
        "one entry NaN": nudged(true, anywhere, torch.nan),
        "permuted": true[:, torch.randperm(true.shape[1])],
        "conjugate missing": true.conj().resolve_conj(),
        "sign": -true,
        "scaled by 1.002": true * 1.002,
        "scaled by 1.0009": true * 1.0009,
        "one entry at 1.1, the rest at 0.5": nudged(true, anywhere, 1.1, true * 1.0005),
    }
    for kind, claimed in claims.items():
        yield kind, of_first(linear(true, claimed))
    faulty = linear(true, claims["one entry at 1.1 of the limit"])
    yield "in a second input", lambda x, y: faulty(y) + x.sin().sum()
    yield "in one of several outputs", lambda x, y: (x * y, x.exp().sum(), faulty(x))


def passes(judge, fn, inputs, **options):
    return judge(fn, inputs, raise_exception=False, **options)


def verdicts():
    counts = collections.defaultdict(collections.Counter)
    for (seed, size), dtype in itertools.product(SEEDS_AND_SIZES, DTYPES):
        torch.manual_seed(seed)
        inputs = tuple(torch.randn(size, dtype=dtype, requires_grad=True) for _ in "xy")
        for true in jacobians(size, dtype):
            for kind, fn in mutants(true):
                full = passes(torch.autograd.gradcheck, fn, inputs)
                ours = passes(devtest.gradcheck, fn, inputs, check_batched_grad=False)
                for key in (kind, f"all of size {size:3}", "all"):
                    counts[key][full, ours] += 1
    print(f"{'':<36}{'full rejects':>14}{'devtest too':>14}{'full passes':>14}{'false alarms':>14}")
    for kind, n in sorted(
        counts.items(), key=lambda item: (item[0] == "all", item[0].startswith("all"))
    ):
        row = (
            n[False, False] + n[False, True],
            n[False, False],
            n[True, True] + n[True, False],
            n[True, False],
        )
        print(f"{kind:<36}" + "".join(f"{count:14}" for count in row))
    return check("False alarms", counts["all"][True, False], at_most=0, unit="")


def seconds(judge, fn, x, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        passes(judge, fn, x)
        times.append(time.perf_counter() - start)
    return min(times)


def speed():
    cases = {
        "sin": torch.sin,
        "normalise": lambda x: x / x.norm(),
        "sum of squares": lambda x: (x * x).sum(),
        "within tolerance": with_backward(torch.clone, lambda grad: grad * 1.0005),
        "failing: reversed": with_backward(torch.clone, lambda grad: grad.flip(0)),
        "failing: sign": with_backward(torch.clone, torch.neg),
        "failing: NaN": with_backward(torch.clone, lambda grad: grad * torch.nan),
    }
    torch.manual_seed(0)
    met = []
    for dtype, (name, fn) in itertools.product(DTYPES, cases.items()):
        x = torch.randn(1000, dtype=dtype, requires_grad=True)
        ratio = seconds(torch.autograd.gradcheck, fn, x, 2) / seconds(devtest.gradcheck, fn, x, 5)
        met.append(check(f"{name}, {dtype}", ratio, at_least=10))
    return all(met)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"speed": speed, "verdicts": verdicts}
    met = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(met))
