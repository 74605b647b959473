"""The pointwise part of an LSTM cell. Gates come in the order input, forget, cell, output."""

import torch
from torch.autograd.function import once_differentiable

from ..common import Draw, assert_close, family, require, widen


def reference(gates, cell):
    i, f, g, o = widen(gates).tensor_split(4, 1)
    state = f.sigmoid() * widen(cell) + i.sigmoid() * g.tanh()
    return (o.sigmoid() * state.tanh()).to(gates.dtype), state.to(cell.dtype)


def _activate_(gates):
    i, f, g, o = gates.tensor_split(4, 1)
    return i.sigmoid_(), f.sigmoid_(), g.tanh_(), o.sigmoid_()


def _gradients(i, f, g, o, cell, grad_hidden, grad_state):
    """Either incoming gradient may be None."""
    dstate = torch.zeros_like(cell) if grad_state is None else widen(grad_state)
    do = torch.zeros_like(o)
    if grad_hidden is not None:
        squashed = (f * cell + i * g).tanh()
        dstate = dstate + widen(grad_hidden) * o * (1 - squashed * squashed)
        do = widen(grad_hidden) * squashed * (1 - o) * o
    di, df = dstate * g * (1 - i) * i, dstate * cell * (1 - f) * f
    return torch.cat([di, df, dstate * i * (1 - g * g), do], 1), dstate * f


class SavedActivations(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gates, cell, workspaces, bug):
        active = widen(gates)
        if bug == "shared_workspace":
            key = (active.shape, active.dtype, active.device)
            if key not in workspaces:
                workspaces.clear()
                workspaces[key] = torch.empty_like(active)
            active = workspaces[key].data.copy_(active)
        elif bug == "activates_input":
            active = active.data
        else:
            active = active.clone()
        i, f, g, o = _activate_(active)
        state = f * widen(cell) + i * g
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(active, cell)
        ctx.dtype, ctx.bug = gates.dtype, bug
        return (o * state.tanh()).to(gates.dtype), state.to(cell.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad_hidden, grad_state):
        active, cell = ctx.saved_tensors
        dgates, dcell = _gradients(*active.tensor_split(4, 1), widen(cell), grad_hidden, grad_state)
        if ctx.bug == "reuses_saved":
            dgates = active.data.copy_(dgates)
        return dgates.to(ctx.dtype), dcell.to(cell.dtype), None, None


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gates, cell):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(gates, cell)
        n = cell.shape[1]
        opened, candidate = widen(gates).sigmoid(), widen(gates[:, 2 * n : 3 * n]).tanh()
        state = opened[:, n : 2 * n] * widen(cell) + opened[:, :n] * candidate
        return (opened[:, 3 * n :] * state.tanh()).to(gates.dtype), state.to(cell.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad_hidden, grad_state):
        gates, cell = ctx.saved_tensors
        active = _activate_(widen(gates).clone())
        dgates, dcell = _gradients(*active, widen(cell), grad_hidden, grad_state)
        return dgates.to(gates.dtype), dcell.to(cell.dtype)


def _check(gates, cell):
    require(gates.is_floating_point() and cell.is_floating_point(), "expected floating tensors")
    require(cell.dim() == 2, "cell must be (batch, hidden)")
    require(gates.shape == (cell.shape[0], 4 * cell.shape[1]), "gates must be (batch, 4 * hidden)")


def make(bug):
    workspaces = {}

    def lstm_cell(gates, cell):
        _check(gates, cell)
        return SavedActivations.apply(gates, cell, workspaces, bug)

    return lstm_cell


def recomputed(gates, cell):
    _check(gates, cell)
    return Recomputed.apply(gates, cell)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(3, 28), draw.normal(3, 7)), (draw.normal(5, 64), draw.normal(5, 16))]


def _input_is_kept(op):
    gates, cell = samples("cpu", torch.float32)[0]
    before = gates.clone()
    op(gates, cell)
    assert_close(gates, before)


def _two_steps(op):
    def gradient(step):
        gates, cell = samples("cpu", torch.float32)[0]
        _, state = step(gates.requires_grad_() * 1, cell)
        return torch.autograd.grad(step(-gates, state)[0].sum(), gates)[0]

    assert_close(gradient(op), gradient(reference))


def _backward_twice(op):
    gates, cell = samples("cpu", torch.float32)[0]
    loss = op(gates.requires_grad_(), cell)[0].sum()
    first = torch.autograd.grad(loss, gates, retain_graph=True)[0].clone()
    assert_close(torch.autograd.grad(loss, gates)[0], first)


BUGS = {
    "activates_input": ("a float32 input is not copied before in-place work", _input_is_kept),
    "shared_workspace": ("a later call overwrites what an earlier call saved", _two_steps),
    "reuses_saved": ("backward destroys saved values, so a second one is wrong", _backward_twice),
}
OTHERS = {"recomputed": recomputed}
CASES = family("lstm_cell", make, OTHERS, BUGS, samples, torch_ref=reference, device="cpu")
