"""The bugs in ``zoo.fused`` are real and its right kernels are right, shown without check_op."""

import copy
import importlib
import itertools

import pytest
import torch

import devtest

if not torch.cuda.is_available():
    pytest.skip("needs CUDA, real or simulated", allow_module_level=True)

from zoo.fused.common import FLOATS, agree, close, normal

on_gpu = importlib.import_module("zoo.fused.triton_kernels")
on_cpu = importlib.import_module("zoo.fused.torch_kernels")

CASES = on_gpu.CASES + on_cpu.CASES
BUGS = [case for case in CASES if case.is_bug]
RIGHT = [case for case in CASES if not case.is_bug]
INF, NAN = torch.inf, torch.nan

pytestmark = [pytest.mark.zoo, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def is_float(arg):
    return torch.is_tensor(arg) and arg.is_floating_point()


def spread(t):
    """The same values, with reversed dimension order in memory, gaps and an offset."""
    if not torch.is_tensor(t) or t.ndim == 0:
        return t
    dims = list(reversed(range(t.ndim)))
    view = t.new_zeros(*t.shape[::-1], 2)[..., 1].permute(dims)
    return view.copy_(t.detach()).requires_grad_(t.requires_grad)


def poke(t, value):
    """A copy with one element replaced."""
    t = t.detach().clone()
    t.view(-1)[1] = value
    return t


def compare(case, args, training=True, **kwargs):
    op, reference = case.op, case.options["torch_ref"]
    if valid := case.options.get("valid"):
        assert valid(*(a.cpu() if torch.is_tensor(a) else a for a in args))
    wrt = [i for i, a in enumerate(args) if is_float(a)]
    if case.name.startswith("kl_div"):
        wrt = [0]
    if case.options.get("derivatives") == 0:
        wrt = []
    if not isinstance(op, torch.nn.Module):
        agree(op, reference, *args, wrt=wrt, **kwargs)
        return
    op, reference = (copy.deepcopy(m).train(training) for m in (op, reference))
    with torch.no_grad():
        for p in op.parameters():
            p.copy_(normal()(*p.shape))
    reference.load_state_dict(op.state_dict())
    agree(op, reference, *args, wrt=wrt, **kwargs)
    for name, expected in reference.state_dict().items():
        close(op.state_dict()[name], expected)
    if list(op.parameters()) and args[0].dtype == torch.float32:
        grads = [torch.autograd.grad(m(*args).sum(), list(m.parameters())) for m in (op, reference)]
        for actual, expected in zip(*grads, strict=True):
            close(actual, expected, 1e-3)


def awkward_layer_norm(draw):
    for shape in [(0, 5), (1,), (3, 1), (37, 7), (2, 2500), (2, 0, 3)]:
        yield draw(*shape), draw(shape[-1]), draw(shape[-1]), 1e-5
    x, w, b = draw(3, 9), draw(9), draw(9)
    for other in (x + 30, x * 1e12, x * 1e-20, poke(x, NAN), poke(x, INF), x[:1].expand(3, 9)):
        yield other, w, b, 1e-2
    yield x, w, b, 0


def awkward_cross_entropy(draw):
    labels = on_gpu.cross_entropy.labels
    x, t = draw(3, 1100), labels([1099, -100, 700])
    masked = x.clone()
    masked[:, :600] = -INF
    for smoothing, reduction in [(0.0, "mean"), (0.2, "none"), (1.0, "sum")]:
        for logits in (x, x + 1e4, masked, poke(x, NAN), poke(x, INF)):
            yield logits, t, -100, smoothing, reduction
        yield x, labels([2, 2, 2]), 2, smoothing, reduction
        yield x[:0], t[:0], -100, smoothing, reduction
        yield draw(2, 1), labels([0, 0]), -100, smoothing, reduction


def awkward_matmul(draw):
    for m, k, n in [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1), (150, 5, 70), (2, 300, 3)]:
        yield draw(m, k), draw(k, n)
    yield poke(draw(3, 5), INF), poke(draw(5, 4), NAN)
    yield draw(1, 5).expand(3, 5), draw(5, 1).expand(5, 4)


def awkward_varlen_attention(draw):
    packed = on_gpu.varlen_attention.packed
    for causal in (False, True):
        yield *packed([3, 0, 5, 2], [1, 4, 0, 150], 4, 2, 5), causal
        yield *packed([35], [33], 1, 1, 1), causal
        yield *packed([], [], 1, 1, 8), causal
        yield *packed([2], [0], 1, 1, 128), causal
        q, k, *rest = packed([4], [4], 1, 1, 16)
        yield torch.full_like(q, 1e3), torch.full_like(k, -1e3), *rest, causal


def awkward_gated_scan(draw):
    for b, t, d in [(0, 2, 3), (2, 3, 0), (1, 1, 1), (2, 3, 150), (1, 60, 2)]:
        yield draw(b, t, d), -draw(b, t, d).abs(), draw(b, d)
    x, g, h = draw(2, 4, 3), draw(2, 4, 3), draw(2, 3)
    yield from [(x, poke(g, -INF), h), (poke(x, NAN), g, h), (poke(x, INF), g, h)]
    yield x.half(), g, h.bfloat16()


def awkward_group_quant(draw):
    for m, n, size in [(0, 8, 4), (2, 0, 4), (2, 3, 1), (5, 72, 24), (1, 2048, 1024)]:
        yield draw(m, n), size
    for scale in (0, 1e-30, 1e30):
        yield draw(2, 16) * scale, 8
    yield torch.arange(-127, 127.5, 0.5, device="cuda")[None], 509


def awkward_kv_cache(draw):
    inputs = on_gpu.kv_cache.inputs
    yield from [inputs([]), inputs([-1, 0, 19, -1]), inputs([-1], 0), inputs([0], 1, 1, 1, 1)]
    yield from [inputs([1, 0], 2, 1, 3, 200), inputs([1], heads=0)]
    *tensors, slots = inputs([5, -1, 2])
    yield *tensors, slots.int()


def awkward_rotary(draw):
    yield from [(draw(0, 16), 3), (draw(0, 2, 16), 0), (draw(1, 16), 5000), (draw(700, 16), 1)]
    yield poke(draw(3, 16), INF), 0


def awkward_batch_norm_act(draw):
    x = draw(2, 6, 3, 4)
    for other in (x[:0], x[:, :, :0], x[:, :, :1, :1], x + 30, x * 1e10, x * 0, poke(x, NAN)):
        yield (other,)
    yield (poke(x, INF),)


def awkward_swiglu(draw):
    x = draw(3, 4)
    yield from [(draw(), draw()), (x[:0], x[:0]), (x * 1e3, x), (x * 1e-30, x * 0)]
    for value in (INF, -INF, NAN):
        yield from [(poke(x, value), x), (x, poke(x, value))]


def awkward_avg_pool(draw):
    for kernel, stride, padding, ceil_mode in itertools.product(
        (1, 2, 3, 4), (1, 2, 5), (0, 1, 2), (False, True)
    ):
        if padding <= kernel // 2:
            yield draw(2, 5, 7), kernel, stride, padding, ceil_mode
    yield draw(0, 2, 4, 4), 2, 2, 0, False
    yield draw(1, 1, 2, 2), 3, 2, 0, True
    yield poke(draw(1, 2, 5, 5), INF), 3, 1, 1, False


def awkward_scatter_mean(draw):
    index = torch.tensor([4, 0, 4, 2])
    yield from [(draw(0, 3), index[:0], 0), (draw(0, 3), index[:0], 2), (draw(4, 0), index, 5)]
    yield from [(draw(4, 3), index.int(), 7), (poke(draw(4, 3), INF), index, 5)]
    yield draw(3000, 2).bfloat16() + 1, torch.zeros(3000, dtype=torch.int64), 1


def awkward_adamw(draw):
    state, settings = on_cpu.adamw.state, on_cpu.adamw.SETTINGS
    for shape in [(), (0, 3), (40000,)]:
        yield *state(*shape), *settings
    for value in (INF, NAN, 1e15):
        p, g, m, v = state(5)
        yield p, poke(g, value), m, v, *settings
    p, g, m, v = state(5)
    yield p.bfloat16(), g.half(), m, v, 10**6, 1.0, 0.0, 0.0, 0.0, 0.0


def awkward_kl_div(draw):
    for shape in [(0, 3), (3, 0), (1, 1), (131, 7)]:
        yield on_cpu.kl_div.distributions(*shape)
    x, p = on_cpu.kl_div.distributions(3, 4)
    yield from [(x, poke(p, 0)), (poke(x, -INF), p), (x.bfloat16(), p)]


@each(BUGS)
def test_witness(case):
    case.witness(case.twin)
    with pytest.raises((AssertionError, RuntimeError, devtest.SanitizerError)):
        case.witness(case.op)


@each(RIGHT)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_samples(case, dtype):
    for args in case.samples(case.options["device"], dtype):
        compare(case, args)


@each(RIGHT)
def test_strides(case):
    for args in case.samples(case.options["device"], torch.float32):
        compare(
            case,
            [spread(a) for a in args],
            cotangent=lambda out: spread(normal(out.device)(*out.shape)),
        )


@each(RIGHT)
def test_awkward_inputs(case):
    awkward = globals()["awkward_" + case.name.partition(".")[0]]
    for args in awkward(normal(case.options["device"])):
        compare(case, args)
        if isinstance(case.op, torch.nn.Module):
            compare(case, args, training=False)
