"""The feature interaction of DLRM: the dense vector, then the dot products of all pairs."""

import torch

from zoo.library.common import Draw, bounded, domain, family, require, widen, witness

WRT = (0, 1)
TILE = 16


def check(dense, sparse, itself):
    require(sparse.dim() == 3 and min(sparse.shape) > 0, "expected (batch, features, width)")
    require(dense.shape == (sparse.shape[0], sparse.shape[2]), "expected (batch, width)")
    require(dense.is_floating_point() and dense.dtype == sparse.dtype, "bad dtypes")
    require(isinstance(itself, bool), "expected a flag")


def stacked(dense, sparse):
    return widen(torch.cat([dense[:, None], sparse], 1))


def reference(dense, sparse, itself=False):
    check(dense, sparse, itself)
    features = stacked(dense, sparse)
    count = features.shape[1]
    rows, columns = torch.tril_indices(count, count, itself - 1, device=dense.device)
    pairs = (features @ features.mT)[:, rows, columns]
    return torch.cat([features[:, 0], pairs], 1).to(dense.dtype)


def make(bug):
    class Interaction(torch.autograd.Function):
        @staticmethod
        def forward(ctx, dense, sparse, itself):
            features = stacked(dense, sparse)
            count, width = features.shape[1:]
            rows, columns = torch.tril_indices(count, count, itself - 1, device=dense.device)
            places = rows * count + columns
            if bug == "short_offsets":
                places = places.short().long()
            ctx.save_for_backward(dense, sparse, places)
            gram = features.new_zeros(len(dense), count, count)
            stop = max(width // TILE, 1) * TILE if bug == "drops_tail" else width
            for start in range(0, stop, TILE):
                tile = features[..., start : start + TILE]
                gram += tile @ tile.mT
            return torch.cat([dense, gram.flatten(1)[:, places].to(dense.dtype)], 1)

        @staticmethod
        def backward(ctx, grad):
            dense, sparse, places = ctx.saved_tensors
            features = stacked(dense, sparse)
            batch, count, width = features.shape
            if bug == "packed_grad":
                grad = grad.as_strided(grad.shape, (grad.shape[1], 1))
            lower = features.new_zeros(batch, count * count)
            lower[:, places] = widen(grad[:, width:])
            lower = lower.view(batch, count, count)
            upper = lower.mT.triu(1) if bug == "diagonal_once" else lower.mT
            result = (lower + upper) @ features
            result[:, 0] += grad[:, :width]
            return result[:, 0].to(dense.dtype), result[:, 1:].to(sparse.dtype), None

    def interact(dense, sparse, itself=False):
        check(dense, sparse, itself)
        return Interaction.apply(dense, sparse, itself)

    return interact


def by_rows(dense, sparse, itself=False):
    """Compute only the lower triangle, one row at a time."""
    check(dense, sparse, itself)
    features = stacked(dense, sparse)
    rows = [
        (features[:, row, None] * features[:, : row + itself]).sum(2)
        for row in range(features.shape[1])
    ]
    return torch.cat([features[:, 0], *rows], 1).to(dense.dtype)


def inputs(draw, batch, count, width, itself=False):
    return draw.normal(batch, width), draw.normal(batch, count, width), itself


def transposed_grad(output):
    return Draw(output.device, output.dtype).normal(*output.shape[::-1]).mT


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 4, 6, 16), inputs(draw, 3, 26, 32), inputs(draw, 2, 3, 8, True)]


def sweep(draw, size):
    yield inputs(draw, 2, size, 5)
    yield inputs(draw, 3, 2, size, True)
    yield inputs(draw, size, 3, 4)


BUGS = {
    "drops_tail": ("tail", witness(reference, lambda d: inputs(d, 2, 4, 24))),
    "short_offsets": ("index", witness(reference, lambda d: inputs(d, 1, 200, 4))),
    "diagonal_once": ("gradient", witness(reference, lambda d: inputs(d, 2, 3, 8, True), WRT)),
    "packed_grad": (
        "layout",
        witness(reference, lambda d: inputs(d, 4, 3, 8), WRT, make_grad=transposed_grad),
    ),
}
CASES = family(
    "dot_interaction",
    make,
    {"by_rows": by_rows},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda dense, sparse, *_: bounded(dense, sparse, limit=1e4)),
)
