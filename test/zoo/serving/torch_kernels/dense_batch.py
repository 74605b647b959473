"""The nodes of a batch of graphs as a padded tensor and a mask. Surplus nodes are dropped."""

import torch

from ...library.common import INDICES, Draw, assert_close, domain, family, require, witness


def check(x, batch, graphs, max_nodes):
    require(x.dim() == 2 and x.is_floating_point(), "expected (nodes, features)")
    require(batch.shape == x.shape[:1] and batch.dtype in INDICES, "expected a graph per node")
    require(all(isinstance(n, int) and n > 0 for n in (graphs, max_nodes)), "expected sizes")
    require(graphs * max_nodes * max(x.shape[1], 1) <= 2**26, "the output is too large")
    require(((batch >= 0) & (batch < graphs)).all(), "a graph is out of range")
    require((batch[1:] >= batch[:-1]).all(), "batch must be sorted")


def reference(x, batch, graphs, max_nodes):
    check(x, batch, graphs, max_nodes)
    dense = x.new_zeros(graphs, max_nodes, x.shape[1])
    mask = torch.zeros(graphs, max_nodes, dtype=torch.bool, device=x.device)
    for graph in batch.unique().tolist():
        nodes = x[batch == graph][:max_nodes]
        dense[graph, : len(nodes)] = nodes
        mask[graph, : len(nodes)] = True
    return dense, mask


def make(bug):
    masks = {}

    def dense_batch(x, batch, graphs, max_nodes):
        check(x, batch, graphs, max_nodes)
        batch = batch.long()
        if bug == "skips_empty_graph":
            batch = batch.unique_consecutive(return_inverse=True)[1]
        counts = torch.bincount(batch, minlength=graphs)
        rank = torch.arange(len(x), device=x.device) - (counts.cumsum(0) - counts)[batch]
        slot = batch * max_nodes + rank
        keep = slot < graphs * max_nodes if bug == "surplus_spills" else rank < max_nodes
        dense = x.new_zeros(graphs * max_nodes, x.shape[1]).index_copy(0, slot[keep], x[keep])
        mask = torch.zeros(graphs * max_nodes, dtype=torch.bool, device=x.device)
        if bug == "reuses_mask":
            mask = masks.setdefault((len(mask), x.device), mask).zero_()
        mask[slot[keep]] = True
        if bug == "mask_from_values":
            mask = dense.ne(0).any(1)
        return dense.view(graphs, max_nodes, x.shape[1]), mask.view(graphs, max_nodes)

    return dense_batch


def gathered(x, batch, graphs, max_nodes):
    """Look up the node of each slot, with a row of zeros for the padding."""
    check(x, batch, graphs, max_nodes)
    starts = torch.searchsorted(
        batch.long().contiguous(), torch.arange(graphs + 1, device=x.device)
    )
    node = starts[:-1, None] + torch.arange(max_nodes, device=x.device)
    mask = node < starts[1:, None]
    return torch.cat([x, x.new_zeros(1, x.shape[1])])[node.where(mask, len(x))], mask


def graphs_of(d, sizes, max_nodes, features=5):
    batch = torch.repeat_interleave(torch.tensor(sizes)).to(d.device)
    return d.normal(len(batch), features), batch, len(sizes), max_nodes


def samples(device, dtype):
    d = Draw(device, dtype)
    return [graphs_of(d, [2, 4, 1], 4), graphs_of(d, [6, 3], 8, features=7)]


def sweep(d, n):
    return [graphs_of(d, [0, n, 1, 0, 5], 4), graphs_of(d, [n, 2], 300, features=n)]


def zero_node(d):
    x, *rest = graphs_of(d, [2, 3], 4)
    x[1] = 0
    return x, *rest


def result_survives(op, device):
    d = Draw(device)
    args = graphs_of(d, [1, 4], 4)
    mask = op(*args)[1]
    op(*graphs_of(d, [3, 2], 4))
    assert_close(mask, reference(*args)[1])


BUGS = {
    "skips_empty_graph": ("indexing", witness(reference, lambda d: graphs_of(d, [2, 0, 3], 4))),
    "surplus_spills": ("boundary", witness(reference, lambda d: graphs_of(d, [6, 1], 4))),
    "mask_from_values": ("mask", witness(reference, zero_node)),
    "reuses_mask": ("state", result_survives),
}
CASES = family(
    "dense_batch",
    make,
    {"gathered": gathered},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda *_, **__: True),
)
