"""torch's own functions, each with two ordinary samples and, for most, a NumPy reference."""

import numpy as np
import scipy.special as sp
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view

from devtest import SampleInput

FUNCTIONS = {}


def entry(op, ref, *samples, name=None, **options):
    """A sample is a tuple in which each list is the shape of a normal tensor."""

    def make(device, dtype):
        def build(item):
            if isinstance(item, list):
                return torch.randn(item, device=device).to(dtype)
            return item(dtype) if callable(item) else item

        return [
            SampleInput(*map(build, sample[:-1]), **sample[-1])
            if isinstance(sample[-1], dict)
            else tuple(map(build, sample))
            for sample in samples
        ]

    FUNCTIONS[name or op.__name__] = op, make, {"ref": ref, **options}


def indices(bound, *shape):
    return lambda dtype: torch.randint(bound, shape)


def unit(*shape):
    return lambda dtype: (torch.rand(shape) * 0.9 + 0.05).to(dtype)


def require(condition):
    if not condition:
        raise ValueError


def standardised(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def layer_norm(x, shape, weight, bias, eps):
    require(x.shape[-1:] == shape == weight.shape == bias.shape)
    return standardised(x, -1, eps) * weight + bias


def rms_norm(x, shape, weight, eps):
    require(x.shape[-1:] == shape == weight.shape)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def group_norm(x, groups):
    require(groups > 0 and x.ndim > 1 and x.shape[1] % groups == 0)
    return standardised(x.reshape(len(x), groups, -1), -1, 1e-5).reshape(x.shape)


def cross_entropy(x, target):
    require(target.shape == x.shape[:1] and (target >= 0).all())
    return -sp.log_softmax(x, 1)[np.arange(len(x)), target].mean()


def loss(elementwise):
    def ref(x, y):
        require(x.shape == y.shape)
        return elementwise(x, y).mean()

    return ref


def pool(reduce):
    def ref(x, size):
        require(size > 0 and x.ndim in (3, 4))
        return reduce(
            sliding_window_view(x, (size, size), (-2, -1))[..., ::size, ::size, :, :], (-2, -1)
        )

    return ref


def sort(x, dim, descending):
    order = np.argsort(x, dim, kind="stable")
    order = np.flip(order, dim) if descending else order
    return np.take_along_axis(x, order, dim), order


def topk(x, k, dim):
    require(0 <= k <= x.shape[dim])
    return [part.take(range(k), dim) for part in sort(x, dim, True)]


def attention(q, k, v, is_causal):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    return sp.softmax(scores, -1) @ v


def conv1d(x, weight):
    return np.einsum("ncls,ocs->nol", sliding_window_view(x, weight.shape[-1], -1), weight)


ROWS = ([4, 12], 1), ([2, 6, 5], 0)
PAIRS = ([4, 12], [4, 12]), ([9], [9])
IMAGES = ([2, 3, 8, 10], 2), ([3, 9, 12], 3)
PLAIN = ([4, 12],), ([2, 6, 5],)

entry(
    F.layer_norm, layer_norm, ([4, 12], (12,), [12], [12], 1e-5), ([2, 3, 8], (8,), [8], [8], 1e-5)
)
entry(F.rms_norm, rms_norm, ([4, 12], (12,), [12], 1e-6), ([2, 3, 8], (8,), [8], 1e-6))
entry(F.group_norm, group_norm, ([2, 6, 5], 3), ([3, 4, 5, 7], 2))
entry(
    F.instance_norm,
    lambda x: standardised(x, tuple(range(2, x.ndim)), 1e-5),
    ([2, 3, 9],),
    ([2, 3, 5, 4],),
)
entry(F.batch_norm, None, ([6, 3, 5], None, None, [3], [3], {"training": True}))
entry(F.normalize, None, *PLAIN, dtypes=[torch.float32, torch.bfloat16])
entry(torch.softmax, sp.softmax, *ROWS)
entry(torch.log_softmax, sp.log_softmax, *ROWS)
entry(torch.logsumexp, sp.logsumexp, *ROWS)

entry(F.cross_entropy, cross_entropy, ([6, 5], indices(5, 6)), ([3, 11], indices(11, 3)))
entry(F.nll_loss, None, ([6, 5], indices(5, 6)), ([3, 11], indices(11, 3)))
entry(F.mse_loss, loss(lambda x, y: (x - y) ** 2), *PAIRS)
entry(F.l1_loss, loss(lambda x, y: abs(x - y)), *PAIRS)
entry(F.huber_loss, loss(lambda x, y: sp.huber(1, x - y)), *PAIRS)
entry(F.smooth_l1_loss, None, *PAIRS)
entry(
    F.binary_cross_entropy_with_logits,
    loss(lambda x, y: np.logaddexp(0, x) - x * y),
    ([4, 12], unit(4, 12)),
    valid=lambda x, target: ((target >= 0) & (target <= 1)).all(),
)
entry(F.cosine_similarity, None, ([4, 12], [4, 12]), dtypes=[torch.float32, torch.bfloat16])

entry(F.max_pool2d, pool(np.max), *IMAGES)
entry(F.avg_pool2d, pool(np.mean), *IMAGES)
entry(F.adaptive_avg_pool2d, None, *IMAGES)
entry(F.adaptive_max_pool2d, None, *IMAGES)
entry(F.interpolate, None, ([2, 3, 5, 7], {"size": (8, 9), "mode": "bilinear"}))
entry(F.conv1d, conv1d, ([2, 3, 12], [4, 3, 5]))

entry(
    torch.sort,
    sort,
    ([4, 12], {"dim": 1, "descending": False}),
    ([9], {"dim": 0, "descending": True}),
)
entry(torch.topk, topk, ([4, 12], 3, 1), ([9], 2, 0))
entry(torch.argmax, np.argmax, *ROWS)
entry(torch.amax, np.max, *ROWS)
entry(torch.median, None, *ROWS)
entry(torch.kthvalue, None, ([4, 12], 3), ([9], 2))

entry(torch.cumsum, np.cumsum, *ROWS)
entry(torch.cumprod, np.cumprod, *ROWS)
entry(torch.cummax, None, *ROWS)
entry(torch.logcumsumexp, np.logaddexp.accumulate, *ROWS)
entry(torch.sum, np.sum, *ROWS)
entry(torch.var, lambda x, dim: x.var(dim, ddof=1), *ROWS)

entry(
    F.scaled_dot_product_attention,
    attention,
    ([2, 2, 8, 4], [2, 2, 8, 4], [2, 2, 8, 4], {"is_causal": False}),
    ([1, 3, 6, 8], [1, 3, 6, 8], [1, 3, 6, 8], {"is_causal": True}),
)
entry(torch.matmul, np.matmul, ([4, 12], [12, 5]), ([2, 6, 5], [2, 5, 3]))
entry(F.embedding, lambda index, table: table[index], (indices(9, 4, 3), [9, 5]))
entry(torch.gather, None, ([4, 12], 1, indices(12, 4, 5)))
entry(F.gelu, lambda x: x * sp.ndtr(x), *PLAIN)
entry(F.silu, lambda x: x * sp.expit(x), *PLAIN)
entry(F.softplus, lambda x: np.logaddexp(0, x), *PLAIN)
entry(F.relu, lambda x: np.maximum(x, 0), *PLAIN)
entry(F.glu, None, ([4, 12],), ([2, 6, 4],))
