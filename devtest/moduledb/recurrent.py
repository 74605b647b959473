"""Recurrent layers and their cells."""

import functools
from typing import Any

import torch
from torch import nn

from devtest.core.marks import Function
from devtest.moduledb.activation import relu, sigmoid, tanh
from devtest.moduledb.linear import affine
from devtest.moduledb.shorthand import entry, init
from devtest.nninfo.module_info import ModuleInfo

Tensor = torch.Tensor
HiddenState = tuple[Tensor, ...]

# Each update takes the projections of the input and of the hidden state, and the state itself.


def _elman(m: Any, from_input: Tensor, from_hidden: Tensor, state: HiddenState) -> HiddenState:
    return ((relu if m.nonlinearity == "relu" else tanh)(from_input + from_hidden),)


def _gru(m: Any, from_input: Tensor, from_hidden: Tensor, state: HiddenState) -> HiddenState:
    reset, update, _ = sigmoid(from_input + from_hidden).chunk(3, -1)
    new = tanh(from_input.chunk(3, -1)[2] + reset * from_hidden.chunk(3, -1)[2])
    return ((1 - update) * new + update * state[0],)


def _lstm(m: Any, from_input: Tensor, from_hidden: Tensor, state: HiddenState) -> HiddenState:
    i, f, g, o = (from_input + from_hidden).chunk(4, -1)
    cell = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(cell), cell


def _step(update: Function, m: Any, suffix: str, x: Tensor, state: Any) -> HiddenState:
    """Advance the layer whose parameters end in ``suffix``. A state of None is all zeros."""

    def parameter(name: str) -> Any:
        return getattr(m, name + suffix, None)

    if state is None:
        sizes = parameter("weight_hh").shape[1], m.hidden_size
        state = [x.new_zeros(*x.shape[:-1], size) for size in sizes]
    from_input = affine(x, parameter("weight_ih"), parameter("bias_ih"))
    from_hidden = affine(state[0], parameter("weight_hh"), parameter("bias_hh"))
    hidden, *rest = update(m, from_input, from_hidden, state)
    projection = parameter("weight_hr")
    return hidden if projection is None else hidden @ projection.T, *rest


def _cell(update: Function, m: Any, x: Tensor, hx: Any = None) -> Any:
    state = _step(update, m, "", x, (hx,) if torch.is_tensor(hx) else hx)
    return state if len(state) > 1 else state[0]


def _layers(update: Function, m: Any, x: Tensor, hx: Any = None) -> Any:
    time_dim = 1 if m.batch_first and x.ndim == 3 else 0
    initial, finals = (hx,) if torch.is_tensor(hx) else hx, list[Any]()
    for layer in range(m.num_layers):
        directions = []
        for suffix, order in [("", 1), ("_reverse", -1)][: 1 + m.bidirectional]:
            state, outputs = initial and [each[len(finals)] for each in initial], []
            for item in x.unbind(time_dim)[::order]:
                state = _step(update, m, f"_l{layer}{suffix}", item, state)
                outputs.append(state[0])
            finals.append(state)
            directions.append(torch.stack(outputs[::order], time_dim))
        x = torch.cat(directions, -1)
    final = tuple(map(torch.stack, zip(*finals, strict=True)))
    return x, final if len(final) > 1 else final[0]


def _entries(name: str, update: Function, **special: Any) -> list[ModuleInfo]:
    """Describe a layer and its cell. ``special`` is a keyword that only this kind of layer has."""

    def state(make: Any, *shape: int) -> Any:
        return (make(*shape), make(*shape)) if name == "LSTM" else make(*shape)

    def layer_cases(make: Any) -> list[tuple[Any, ...]]:
        return [
            (init(5, 4), make(2, 3, 5)),
            (
                init(2, 3, 2, batch_first=True, bidirectional=True),
                make(1, 3, 2),
                state(make, 4, 1, 3),
            ),
            (init(3, 4, bias=False, **special), make(2, 3)),
        ]

    def cell_cases(make: Any) -> list[tuple[Any, ...]]:
        other = init(5, 4, bias=False, **(special if name == "RNN" else {}))
        return [(init(5, 4), make(3, 5), state(make, 3, 4)), (other, make(5))]

    return [
        entry(
            getattr(nn, name),
            functools.partial(_layers, update),
            layer_cases,
            lambda make: [(init(5, 0), ValueError, "hidden_size must be greater than zero")],
            train_and_eval_differ=True,
        ),
        entry(
            getattr(nn, f"{name}Cell"),
            functools.partial(_cell, update),
            cell_cases,
            lambda make: [(init(5, 4), make(2, 3, 5), ValueError, "Expected input to be 1D or 2D")],
        ),
    ]


MODULES = [
    *_entries("RNN", _elman, nonlinearity="relu"),
    *_entries("GRU", _gru),
    *_entries("LSTM", _lstm, proj_size=2),
]
