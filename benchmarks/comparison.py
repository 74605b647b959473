"""Time ``assertEqual`` beside torch's own, in one process: python comparison.py [TEXT]

With TEXT, only the cases whose name holds it are run. Exits with 1 if a target is missed. Failing
sparse tensors are groups of their own, outside the other means.
"""

import collections
import sys
import time
from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from targets import check
from torch.testing._internal.common_utils import TestCase as PeerCase

import devtest

TARGETS = {"all": 12, "tensors": 8, "worst": 2.5, "sparse": 1}
NEAR_EQUAL = 1.3
"""A case may miss the target for the worst if it takes at most this many times ``torch.equal``."""
SIZES = {
    "1": (1,),
    "25": (5, 5),
    "1k": (25, 40),
    "60k": (200, 300),
    "1M": (1000, 1000),
    "16M": (4096, 4096),
}
DTYPES = ("float32", "float64", "float16", "bfloat16", "complex64", "int64", "uint8", "bool")
RELATIONS = ("equal", "close", "one wrong", "all wrong")


class Case(NamedTuple):
    group: str
    name: str
    actual: Any
    expected: Any
    fails: bool


def tensor_pair(shape: tuple[int, ...], dtype: torch.dtype, relation: str) -> tuple[Any, Any]:
    """Close values are one unit in the last place apart, at the scale of activations."""
    expected = devtest.make_tensor(shape, dtype=dtype, device="cpu")
    actual = expected.clone()
    if relation == "close":
        parts = torch.view_as_real(actual) if dtype.is_complex else actual
        parts.copy_(parts.nextafter(torch.zeros_like(parts)))
    elif relation != "equal":
        wrong = (
            actual.view(-1)[actual.numel() * 2 // 3 :][:1] if relation == "one wrong" else actual
        )
        wrong.logical_not_() if dtype is torch.bool else wrong.add_(1)
    return actual, expected


def tensor_cases() -> Iterator[Case]:
    for size, shape in SIZES.items():
        for name in DTYPES:
            dtype = getattr(torch, name)
            for relation in RELATIONS:
                if relation != "close" or dtype.is_floating_point or dtype.is_complex:
                    pair = tensor_pair(shape, dtype, relation)
                    yield Case("tensors", f"{name} {size} {relation}", *pair, "wrong" in relation)


def layout_cases() -> Iterator[Case]:
    for size, shape in list(SIZES.items())[1:]:
        for relation in RELATIONS[:3]:
            a, e = tensor_pair(shape, torch.float32, relation)
            pairs = {
                "both transposed": (a.T, e.T),
                "one transposed": (a.T.contiguous().T, e),
                "with gaps": (devtest.noncontiguous_like(a), e),
                "arrays": (a.numpy(), e.numpy()),
                "tensor and array": (a, e.numpy()),
            }
            for layout, pair in pairs.items():
                group = "arrays" if "array" in layout else "tensors"
                yield Case(group, f"{layout} {size} {relation}", *pair, "wrong" in relation)


def scalar_cases() -> Iterator[Case]:
    pairs = {
        "ints": (3, 3, 4),
        "floats": (0.1 + 0.2, 0.3, 0.4),
        "bools": (True, True, False),
        "tensor and number": (torch.tensor(0.1), 0.1, 0.2),
        "sizes": (torch.Size([2, 3, 4]), (2, 3, 4), (2, 3, 5)),
        "strings": ("float32", "float32", "float64"),
        "dtypes": (torch.half, torch.half, torch.int8),
        "tensor and list": (torch.arange(6.0), [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 6]),
    }
    for name, (actual, right, wrong) in pairs.items():
        yield Case("scalars", f"{name} matching", actual, right, False)
        yield Case("scalars", f"{name} wrong", actual, wrong, True)


def container_cases() -> Iterator[Case]:
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    state = torch.nn.TransformerEncoder(layer, 6).state_dict()
    for relation in RELATIONS:
        fails = "wrong" in relation
        actual, expected = tensor_pair((10_000,), torch.float64, relation)
        yield Case(
            "containers", f"floats in a list {relation}", actual.tolist(), expected.tolist(), fails
        )
        lists = (list(side.view(500, 20)) for side in (actual, expected))
        yield Case("containers", f"tensors in a list {relation}", *lists, fails)
        scale = {"equal": 1, "close": 1 + 2e-7}.get(relation, 1)
        changed = {k: v * scale + (relation == "all wrong") for k, v in state.items()}
        changed["layers.3.linear1.weight"][5, 5] += fails
        yield Case("containers", f"state dict {relation}", changed, state, fails)


def sparse_cases() -> Iterator[Case]:
    """A third of the blocks or rows are stored. Where the indices differ, torch reports only that.

    devtest goes on to compare the values then, so those cases are shown without a target.
    """
    layouts: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "COO": torch.Tensor.to_sparse,
        "hybrid": lambda dense: dense.to_sparse(1),
        "CSR": torch.Tensor.to_sparse_csr,
        "CSC": torch.Tensor.to_sparse_csc,
        "BSR 2x2": lambda dense: dense.to_sparse_bsr((2, 2)),
        "BSR 8x8": lambda dense: dense.to_sparse_bsr((8, 8)),
        "BSC 8x8": lambda dense: dense.to_sparse_bsc((8, 8)),
    }
    for size in (16, 512):
        band = torch.arange(size) // 8
        for layout, convert in layouts.items():
            stored = (band[:, None] + band * (layout != "hybrid")) % 3 == 0
            expected = (torch.rand(size, size) + 1) * stored
            one_wrong, one_more = expected.clone(), expected.clone()
            one_wrong[1, 1] += 1
            one_more[8, 8] = 1
            for group, relation, actual in (
                ("sparse", "one wrong", one_wrong),
                ("sparse", "all wrong", expected * 2),
                ("sparse, other indices", "one more", one_more),
            ):
                name = f"sparse {layout} {size} {relation}"
                yield Case(group, name, convert(actual), convert(expected), True)


def seconds(assert_equal: Callable[[Any, Any], None], case: Case, calls: int) -> float:
    actual, expected, failures = case.actual, case.expected, 0
    start = time.perf_counter()
    for _ in range(calls):
        try:
            assert_equal(actual, expected)
        except AssertionError:
            failures += 1
    elapsed = time.perf_counter() - start
    assert failures == calls * case.fails, f"wrong verdict on {case.name}"
    return elapsed / calls


def best_times(case: Case, *contenders: Callable[[Any, Any], None]) -> list[float]:
    """Return the time of each contender: the best of five turns, taken alternately."""
    calls = [max(1, int(0.005 / seconds(each, case, 2))) for each in contenders]
    turns = [
        [seconds(*turn[:1], case, turn[1]) for turn in zip(contenders, calls, strict=True)]
        for _ in range(5)
    ]
    return [min(times) for times in zip(*turns, strict=True)]


def assert_identical(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(actual, expected):
        raise AssertionError


def is_near_equal(case: Case) -> bool:
    """Return whether a case takes about as long as ``torch.equal``, which only reads the values."""
    if case.group != "tensors" or torch.equal(case.actual, case.expected) == case.fails:
        return False
    floor, ours = best_times(case, assert_identical, devtest.TestCase().assertEqual)
    return ours <= NEAR_EQUAL * floor


def check_worst(ratios: dict[str, float], target: float) -> bool:
    if not ratios:
        return True
    worst = min(ratios, key=ratios.__getitem__)
    below = sum(ratio < target for ratio in ratios.values())
    return check(f"{worst} ({below} miss)", ratios[worst], at_least=target)


def main(text: str = "") -> bool:
    torch.manual_seed(0)
    groups: dict[str, dict[str, float]] = collections.defaultdict(dict)
    held_to_worst: dict[str, float] = {}
    for cases in (tensor_cases, layout_cases, scalar_cases, container_cases, sparse_cases):
        for case in cases():
            if text not in case.name:
                continue
            peer, ours = best_times(case, PeerCase().assertEqual, devtest.TestCase().assertEqual)
            ratio, note = peer / ours, ""
            groups[case.group][case.name] = ratio
            if cases is not sparse_cases:
                for group in ("all", "failing" if case.fails else "passing"):
                    groups[group][case.name] = ratio
                if ratio < TARGETS["worst"] and is_near_equal(case):
                    note = f"  within {NEAR_EQUAL}x of torch.equal"
                else:
                    held_to_worst[case.name] = ratio
            print(f"{case.name:<36}{peer * 1e6:12.1f} us{ours * 1e6:12.1f} us{ratio:8.1f}x{note}")
    print("\nGeometric means, and the worst cases")
    results = [
        check(
            f"{group}, {len(found)} cases",
            geometric_mean(found.values()),
            at_least=TARGETS.get(group, 0 if group.startswith("sparse") else 1),
        )
        for group, found in groups.items()
    ]
    results.append(check_worst(held_to_worst, TARGETS["worst"]))
    results.append(check_worst(groups["sparse"], TARGETS["sparse"]))
    return all(results)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
