"""The mean of the rows that share an index. A segment without rows gives zeros."""

import torch

from ..common import Family, agree, normal, widen


def reference(src, index, segments):
    out = widen(src).new_zeros(segments, src.shape[1])
    index = index.long()[:, None].expand_as(src)
    return out.scatter_reduce(0, index, widen(src), "mean", include_self=False).to(src.dtype)


def valid(src, index, segments):
    return (
        src.ndim == 2
        and src.is_floating_point()
        and index.shape == src.shape[:1]
        and index.dtype in (torch.int32, torch.int64)
        and 0 <= segments <= 1 << 20
        and bool(((index >= 0) & (index < segments)).all())
    )


class ScatterMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, src, index, segments, bug):
        index, rows = index.long(), widen(src)
        counts = torch.bincount(index, minlength=segments)
        if bug == "narrow_counts":
            counts = src.new_zeros(segments).index_add_(0, index, src.new_ones(len(src)))
        if bug != "empty_segment":
            counts = counts.clamp(min=1)
        total = rows.new_zeros(segments, src.shape[1])
        if bug == "one_hot_product":
            members = index == torch.arange(segments, device=src.device)[:, None]
            total += members.to(rows.dtype) @ rows
        else:
            total.index_add_(0, index, rows)
        ctx.save_for_backward(index, counts)
        ctx.bug = bug
        return (total / counts[:, None]).to(src.dtype)

    @staticmethod
    def backward(ctx, dy):
        index, counts = ctx.saved_tensors
        if ctx.bug == "backward_assumes_sorted":
            index = torch.repeat_interleave(torch.bincount(index))
        return (widen(dy) / counts[:, None])[index].to(dy.dtype), None, None, None


def make(bug):
    def scatter_mean(src, index, segments):
        return ScatterMean.apply(src, index, segments, bug)

    return scatter_mean


def compacted_scatter_mean(src, index, segments):
    """Reduces over the segments that occur, then places the results."""
    present, inverse, counts = index.long().unique(return_inverse=True, return_counts=True)
    rows = widen(src)
    total = rows.new_zeros(len(present), src.shape[1]).index_add(0, inverse, rows)
    means = (total / counts[:, None]).to(src.dtype)
    return src.new_zeros(segments, src.shape[1]).index_copy(0, present, means)


def samples(device, dtype):
    draw = normal(device, dtype)
    return [
        (draw(9, 5), torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2], device=device), 3),
        (draw(7, 12), torch.tensor([0, 1, 1, 2, 3, 3, 3], device=device), 4),
    ]


family = Family("scatter_mean", make, samples, torch_ref=reference, device="cpu", valid=valid)
family.right("index_add", "index_add with a backward written by hand", make(""))
family.right("compacted", "reduces over the segments that occur", compacted_scatter_mean)


@family.bug
def narrow_counts(op):
    """Rows are counted in the input dtype, where the count stops growing."""
    src = torch.ones(600, 2, dtype=torch.bfloat16)
    agree(op, reference, src, torch.zeros(600, dtype=torch.int64), 1)


@family.bug
def empty_segment(op):
    """A segment without rows is 0 / 0."""
    agree(op, reference, normal()(3, 2), torch.tensor([0, 0, 2]), 3)


@family.bug
def one_hot_product(op):
    """The sum is a product with a one-hot matrix, so a NaN or inf spreads to all segments."""
    agree(op, reference, torch.tensor([[1.0], [torch.inf]]), torch.tensor([0, 1]), 2)


@family.bug
def backward_assumes_sorted(op):
    """The backward takes the index to be sorted."""
    agree(op, reference, normal()(4, 2), torch.tensor([1, 0, 1, 2]), 3, wrt=[0])
