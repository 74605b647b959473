"""The bugs in ``zoo.training`` are real and its right kernels are right, shown without check_op."""

import importlib
import itertools

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs CUDA, real or simulated", allow_module_level=True)

pytestmark = pytest.mark.zoo
common = importlib.import_module("zoo.library.common")
plain = importlib.import_module("zoo.training.torch_kernels")
fused = importlib.import_module("zoo.training.triton_kernels")
DEVICE = {c.name: "cpu" for c in plain.CASES} | {c.name: "cuda" for c in fused.CASES}
CASES = plain.CASES + fused.CASES
BUGS = [case for case in CASES if case.is_bug]
RIGHTS = [case for case in CASES if not case.is_bug]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def ranges(draw, rows, count):
    return draw.integers(0, rows + 1, count + 1).cpu().sort().values.to(draw.device)


INPUTS = {
    "alibi": lambda d: [
        (d.normal(*s),)
        for s in [
            (1, 1, 1, 1),
            (2, 12, 3, 700),
            (2, 7, 9, 4),
            (0, 3, 2, 2),
            (2, 3, 0, 5),
            (1, 2, 3, 0),
        ]
    ],
    "blur_pool": lambda d: [
        (d.normal(*s), size, stride)
        for s, size, stride in [
            ((1, 1, 2, 2), 3, 2),
            ((2, 3, 7, 33), 5, 3),
            ((0, 2, 5, 5), 3, 1),
            ((1, 2, 4, 9), 7, 5),
        ]
    ],
    "box_iou": lambda d: [
        (plain.box_iou.boxes(d, n), plain.box_iou.boxes(d, m) + shift)
        for n, m, shift in [(0, 3, 0), (3, 0, 0), (1, 1, 0), (1100, 5, 20)]
    ],
    "clip_gradients": lambda d: [
        (d.normal(n, 3), d.normal(m), 2.0, order)
        for n, m in [(0, 0), (0, 4), (1, 1), (3000, 70)]
        for order in (1, 2, common.INF)
    ],
    "dpo_loss": lambda d: [
        (d.normal(n), d.normal(n), beta, smoothing)
        for n, beta, smoothing in [(0, 0.1, 0), (1, 2, 0.5), (300, 0.5, 0.2), (40, 1, 0)]
    ],
    "graph_conv": lambda d: [
        (d.normal(n, f), d.integers(0, max(n, 1), 2, e), d.uniform(e) + 0.1)
        for n, f, e in [(0, 3, 0), (4, 3, 0), (4, 0, 5), (1, 1, 3), (40, 5, 30), (9, 7, 500)]
    ],
    "weight_norm": lambda d: [
        (d.normal(*s), d.normal(s[dim]), dim)
        for s, dim in [((1, 2), 0), ((3, 900), 0), ((4, 5, 6), -1), ((2, 3, 4, 5), -3)]
    ],
    "chunk_cumsum": lambda d: (
        [
            (d.normal(*s), chunk, reverse, 0.7)
            for s, chunk in [
                ((0, 3, 2), 16),
                ((2, 0, 2), 16),
                ((1, 1, 1), 32),
                ((2, 70, 9), 64),
                ((1, 18, 130), 16),
            ]
            for reverse in (False, True)
        ]
        + [(d.normal(2, 20, 3).relu().log(), 16, True)]
    ),
    "greedy": lambda d: (
        [(d.normal(*s),) for s in [(0, 3), (1, 1), (3, 1024), (2, 2500)]]
        + [(d.normal(2, 1500) - common.INF,), (d.normal(2, 1500) * common.INF,)]
    ),
    "l2_norm": lambda d: [(d.normal(*s), 1e-3) for s in [(0, 3), (2,), (3, 3, 257), (2, 1100)]],
    "modulate": lambda d: [
        fused.modulate.inputs(d, *s)
        for s in [(0, 2, 3), (2, 0, 3), (2, 3, 0), (1, 1, 1), (2, 35, 70)]
    ],
    "moe_combine": lambda d: [
        (d.normal(n, w), d.integers(-1, n, t, k).int(), d.normal(t, k))
        for n, w, t, k in [
            (0, 3, 2, 2),
            (3, 0, 2, 2),
            (3, 4, 0, 2),
            (3, 4, 2, 0),
            (1, 1, 1, 1),
            (5, 140, 2, 9),
        ]
    ],
    "segment_max": lambda d: [
        (d.normal(n, w), ranges(d, n, count))
        for n, w, count in [(0, 3, 2), (4, 0, 2), (4, 3, 0), (1, 1, 3), (5, 3, 7), (170, 35, 2)]
    ],
    "token_bitmask": lambda d: [
        (d.normal(r, v), d.integers(-(2**31), 2**31, r, w).int())
        for r, v, w in [(0, 5, 1), (2, 0, 0), (1, 1, 1), (3, 33, 5), (2, 2100, 66)]
    ],
}


def spaced(t):
    return torch.stack([t, t], -1)[..., 1]


def reversed_dims(t):
    dims = list(range(t.dim()))[::-1]
    return t.permute(dims).contiguous().permute(dims)


def on_floats(function):
    return lambda t: function(t) if t.is_floating_point() else t.clone()


CHANGES = {
    "plain": torch.clone,
    "spaced": spaced,
    "reversed": reversed_dims,
    "large": on_floats(lambda t: t * 100),
    "huge": on_floats(lambda t: t * 1e11),
    "tiny": on_floats(lambda t: t * 1e-5),
    "negative": on_floats(lambda t: -t.abs() - 1),
    "ties": on_floats(torch.round),
    "zeros": on_floats(torch.zeros_like),
}


def mapped(function, args):
    return [function(a) if torch.is_tensor(a) else a for a in args]


def near(actual, expected, floor=0.0):
    """Compare with float64 values, relative to the largest of them."""
    actual, expected = actual.detach().cpu(), expected.detach()
    if not actual.is_floating_point():
        assert torch.equal(actual, expected)
        return
    finite = expected[expected.isfinite()].abs()
    peak = max(float(finite.max()) if finite.numel() else 0, floor)
    info = torch.finfo(actual.dtype)
    allowed = max(2 * info.eps, 2e-5) * peak + info.tiny
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=allowed)


def compare(case, args, backward):
    reference = case.options["torch_ref"]
    exact = mapped(lambda t: on_floats(torch.Tensor.double)(t.cpu()), args)
    wrt = [
        i for i, a in enumerate(args) if backward and torch.is_tensor(a) and a.is_floating_point()
    ]
    for i in wrt:
        args[i].requires_grad_()
        exact[i].requires_grad_()
    narrow = reference(*mapped(lambda t: t.detach().cpu().clone(), args))
    actual, expected = case.op(*args), reference(*exact)
    if actual is None:
        actual, expected, narrow = args[0], exact[0], args[0]
    for a, e, n in zip(*map(common.as_tuple, (actual, expected, narrow)), strict=True):
        assert a.dtype == n.dtype
        near(a, e)
    if wrt:
        draw = common.Draw(actual.device, actual.dtype)
        draw.generator.manual_seed(1)
        grad = spaced(draw.normal(*actual.shape))
        ours = torch.autograd.grad(actual, [args[i] for i in wrt], grad)
        theirs = torch.autograd.grad(expected, [exact[i] for i in wrt], grad.cpu().double())
        for i, a, e in zip(wrt, ours, theirs, strict=True):
            # The gradient of a lone edge weight is a difference of equal terms.
            cancels = case.name.startswith("graph_conv") and i == 2 and e.numel() and grad.numel()
            floor = float((exact[0].abs().max() / exact[2].min()).detach()) if cancels else 0.0
            if case.name.startswith("dpo_loss"):
                floor = 0.01  # With smoothing, the slope crosses zero by cancellation.
            near(a, e, floor)


def accepted(case, args):
    valid = case.options.get("valid")
    return valid is None or valid(*mapped(torch.Tensor.cpu, args))


@each(BUGS)
def test_witness(case):
    case.witness(case.twin, DEVICE[case.name])
    with pytest.raises(AssertionError, match=r"not close|not equal|do not match|Race between"):
        case.witness(case.op, DEVICE[case.name])


@each(CASES)
def test_forward_on_samples(case):
    for dtype in common.FLOATS:
        assert all(accepted(case, args) for args in case.samples(DEVICE[case.name], dtype))
    for args in case.samples(DEVICE[case.name], torch.float32):
        compare(case, args, backward=False)


@each(RIGHTS)
@pytest.mark.parametrize("dtype", common.FLOATS, ids=str)
def test_right(case, dtype):
    device = DEVICE[case.name]
    (build,) = [build for name, build in INPUTS.items() if case.name.startswith(name)]
    inputs = build(common.Draw(device, dtype)) + case.samples(device, dtype)
    assert all(accepted(case, args) for args in inputs)
    for args, change in itertools.product(inputs, CHANGES.values()):
        changed = mapped(change, args)
        if accepted(case, changed):
            compare(case, changed, backward=case.options.get("derivatives") != 0)
