"""Propagate features along weighted, directed edges, normalised by the roots of in-degrees."""

import torch

from ...library.common import (
    Draw,
    assert_agrees,
    bounded,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)


def check(x, edges, weight):
    require(x.dim() == 2 and weight.dim() == 1, "expected a matrix and a vector")
    require(edges.shape == (2, len(weight)), "expected two nodes for each weight")
    require(edges.dtype == torch.int64, "expected int64 edges")
    require(((edges >= 0) & (edges < len(x))).all(), "a node is out of range")


def in_range(x, edges, weight):
    return bounded(x) and bounded(weight, limit=1e6) and (weight.double() >= 1e-6).all()


def inverse_root(degree):
    return torch.where(degree > 0, degree, 1).rsqrt() * (degree > 0)


def reference(x, edges, weight):
    check(x, edges, weight)
    source, target = edges
    h, w = widen(x), widen(weight)
    root = inverse_root(w.new_zeros(len(x)).index_add(0, target, w))
    messages = (root[source] * w * root[target])[:, None] * h[source]
    return torch.zeros_like(h).index_add(0, target, messages).to(x.dtype)


def make(bug):
    cache = {}

    def coefficients(edges, w, nodes):
        source, target = edges
        degree = w.new_zeros(nodes).scatter_add(0, source if bug == "out_degree" else target, w)
        if bug == "stale_degree":
            if cache.get("edges") is not edges or cache["degree"].shape != degree.shape:
                cache.update(edges=edges, degree=degree.detach())
            degree = cache["degree"] + (degree - degree.detach())
        if bug == "detached_degree":
            degree = degree.detach()
        root = degree.rsqrt() if bug == "zero_degree" else inverse_root(degree)
        return w * root[source] * root[target]

    def graph_conv(x, edges, weight):
        check(x, edges, weight)
        require_floats(x, weight)
        messages = x.float()[edges[0]] * coefficients(edges, weight.float(), len(x))[:, None]
        index = edges[1, :, None].expand_as(messages)
        return messages.new_zeros(x.shape).scatter_add(0, index, messages).to(x.dtype)

    return graph_conv


def on_nodes(x, edges, weight):
    """Scale the nodes before and after a plain weighted sum."""
    check(x, edges, weight)
    require_floats(x, weight)
    source, target = edges
    w = weight.float()
    root = inverse_root(w.new_zeros(len(x)).index_add(0, target, w))[:, None]
    messages = (root * x.float())[source] * w[:, None]
    return (root * w.new_zeros(x.shape).index_add(0, target, messages)).to(x.dtype)


def undirected(draw, nodes, features):
    ring = torch.arange(nodes, device=draw.device)
    pairs = torch.cat([torch.stack([ring, ring.roll(1)]), draw.integers(0, nodes, 2, 3)], 1)
    weight = draw.uniform(nodes + 3) + 0.5
    return draw.normal(nodes, features), torch.cat([pairs, pairs.flip(0)], 1), weight.repeat(2)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [undirected(draw, 6, 4), undirected(draw, 11, 8)]


def chain(draw):
    edges = torch.tensor([[0, 1, 2], [1, 2, 3]], device=draw.device)
    return draw.normal(4, 5), edges, draw.uniform(3) + 0.5


def new_weights(op, device):
    x, edges, weight = undirected(Draw(device), 6, 4)
    op(x, edges, weight)
    assert_agrees(lambda h, _, w: op(h, edges, w), reference, (x, edges, 3 * weight))


BUGS = {
    "out_degree": ("indexing", witness(reference, chain)),
    "zero_degree": ("numerics", witness(reference, chain)),
    "detached_degree": ("backward", witness(reference, lambda d: undirected(d, 6, 4), (0, 2))),
    "stale_degree": ("state", new_weights),
}
CASES = family(
    "graph_conv",
    make,
    {"on_nodes": on_nodes},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
)
