"""One step of each optimizer in NumPy, with the defaults and the formulas of torch's manual.

Each function takes a parameter, its gradient and its state, and returns the new parameter. A
missing entry of the state is 0, and ``state["step"]`` counts from 1. ``maximize`` has already been
applied to the gradient.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from devtest.compare.host import Array
from devtest.numerics.error_models import root_mean_square

State = Any
Pair = Sequence[float]


def _average(state: State, name: str, value: Array, decay: float) -> Any:
    """Update an exponential moving average, and return it."""
    state[name] = decay * state[name] + (1 - decay) * value
    return state[name]


def _decayed(p: Array, g: Array, lr: float, decay: float, is_decoupled: bool) -> tuple[Any, Any]:
    """Apply weight decay, either to the parameter or to its gradient."""
    return (p - lr * decay * p, g) if is_decoupled else (p, g + decay * p)


def sgd(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
) -> Any:
    g = g + weight_decay * p
    if momentum:
        weight = 1 if state["step"] == 1 else 1 - dampening
        buffer = state["momentum_buffer"] = momentum * state["momentum_buffer"] + weight * g
        g = g + momentum * buffer if nesterov else buffer
    return p - lr * g


def asgd(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1e-2,
    lambd: float = 1e-4,
    alpha: float = 0.75,
    t0: float = 1e6,
    weight_decay: float = 0,
) -> Any:
    earlier_steps = state["step"] - 1
    eta = lr / (1 + lambd * lr * earlier_steps) ** alpha
    p = p - eta * (lambd * p + g + weight_decay * p)
    _average(state, "ax", p, 1 - 1 / max(1, earlier_steps - t0))
    return p


def rprop(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1e-2,
    etas: Pair = (0.5, 1.2),
    step_sizes: Pair = (1e-6, 50),
) -> Any:
    agreement = np.sign(g) * np.sign(state["prev"])
    factor = np.select([agreement < 0, agreement > 0], list(etas), 1)
    state["step_size"] = np.clip(state.get("step_size", lr) * factor, step_sizes[0], step_sizes[1])
    state["prev"] = np.where(agreement < 0, 0, g)
    return p - state["step_size"] * np.sign(state["prev"])


def adagrad(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1e-2,
    lr_decay: float = 0,
    weight_decay: float = 0,
    initial_accumulator_value: float = 0,
    eps: float = 1e-10,
) -> Any:
    g = g + weight_decay * p
    state["sum"] = state.get("sum", initial_accumulator_value) + g**2
    return p - lr / (1 + (state["step"] - 1) * lr_decay) * g / (np.sqrt(state["sum"]) + eps)


def adadelta(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0,
) -> Any:
    g = g + weight_decay * p
    delta = g * np.sqrt(
        (state["acc_delta"] + eps) / (_average(state, "square_avg", g**2, rho) + eps)
    )
    _average(state, "acc_delta", delta**2, rho)
    return p - lr * delta


def rmsprop(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0,
    momentum: float = 0,
    centered: bool = False,
) -> Any:
    g = g + weight_decay * p
    variance = _average(state, "square_avg", g**2, alpha)
    if centered:
        variance = variance - _average(state, "grad_avg", g, alpha) ** 2
    update = g / (np.sqrt(variance) + eps)
    if momentum:
        update = state["momentum_buffer"] = momentum * state["momentum_buffer"] + update
    return p - lr * update


def adam(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = False,
) -> Any:
    p, g = _decayed(p, g, lr, weight_decay, decoupled_weight_decay)
    m, v = _average(state, "exp_avg", g, betas[0]), _average(state, "exp_avg_sq", g**2, betas[1])
    if amsgrad:
        v = state["max_exp_avg_sq"] = np.maximum(state["max_exp_avg_sq"], v)
    first, second = (1 - beta ** state["step"] for beta in betas)
    return p - lr * (m / first) / (np.sqrt(v / second) + eps)


def adamw(p: Array, g: Array, state: State, weight_decay: float = 1e-2, **options: Any) -> Any:
    return adam(p, g, state, weight_decay=weight_decay, decoupled_weight_decay=True, **options)


def sparse_adam(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: float = 1e-8,
) -> Any:
    """Adam on the elements that have a gradient. ``eps`` is added before the bias correction."""
    is_given = g != 0
    for name, value, beta in (("exp_avg", g, betas[0]), ("exp_avg_sq", g**2, betas[1])):
        state[name] = state[name] + is_given * (1 - beta) * (value - state[name])
    first, second = (1 - beta ** state["step"] for beta in betas)
    update = state["exp_avg"] / (np.sqrt(state["exp_avg_sq"]) + eps)
    return p - is_given * lr * np.sqrt(second) / first * update


def adamax(
    p: Array,
    g: Array,
    state: State,
    lr: float = 2e-3,
    betas: Pair = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
) -> Any:
    g = g + weight_decay * p
    m = _average(state, "exp_avg", g, betas[0])
    state["exp_inf"] = np.maximum(betas[1] * state["exp_inf"], np.abs(g) + eps)
    return p - lr * m / ((1 - betas[0] ** state["step"]) * state["exp_inf"])


def nadam(
    p: Array,
    g: Array,
    state: State,
    lr: float = 2e-3,
    betas: Pair = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    momentum_decay: float = 4e-3,
    decoupled_weight_decay: bool = False,
) -> Any:
    p, g = _decayed(p, g, lr, weight_decay, decoupled_weight_decay)
    m, v = _average(state, "exp_avg", g, betas[0]), _average(state, "exp_avg_sq", g**2, betas[1])
    t = state["step"]
    mu = betas[0] * (1 - 0.96 ** (np.arange(1, t + 2) * momentum_decay) / 2)
    m_hat = mu[-1] * m / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
    return p - lr * m_hat / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


def radam(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    decoupled_weight_decay: bool = False,
) -> Any:
    p, g = _decayed(p, g, lr, weight_decay, decoupled_weight_decay)
    m, v = _average(state, "exp_avg", g, betas[0]), _average(state, "exp_avg_sq", g**2, betas[1])
    first, second = (1 - beta ** state["step"] for beta in betas)
    limit = 2 / (1 - betas[1]) - 1
    rho = limit - 2 * state["step"] * (1 - second) / second
    if rho <= 5:
        return p - lr * m / first
    rectifier = np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return p - lr * m / first * rectifier * np.sqrt(second) / (np.sqrt(v) + eps)


def adafactor(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: float = 0,
) -> Any:
    """The factors are means, as in torch's state. With the manual's sums, ``eps`` would differ."""
    t, floor = state["step"], state.finfo.eps if eps[0] is None else eps[0]
    beta = 1 - t**beta2_decay
    if g.ndim > 1:
        rows = _average(state, "row_var", (g**2).mean(-1, keepdims=True), beta)
        columns = _average(state, "col_var", (g**2).mean(-2, keepdims=True), beta)
        variance = rows * columns / np.maximum(rows.mean(-2, keepdims=True), floor)
    else:
        variance = _average(state, "variance", g**2, beta)
    update = g / np.maximum(np.sqrt(variance), floor)
    alpha = max(eps[1], root_mean_square(p)) * min(lr, t**-0.5)
    return p - lr * weight_decay * p - alpha * update / max(1, root_mean_square(update) / d)


def muon(
    p: Array,
    g: Array,
    state: State,
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Any:
    """The buffer is the manual's times ``1 - momentum``, as in torch's state."""
    buffer = _average(state, "momentum_buffer", g, momentum)
    update = (1 - momentum) * g + momentum * buffer if nesterov else buffer
    # A Newton-Schulz iteration applies an odd polynomial to each singular value.
    left, values, right = np.linalg.svd(update, full_matrices=False)
    values = values / max(float(np.linalg.norm(values)), eps)
    for _ in range(ns_steps):
        values = values * np.polyval(ns_coefficients[::-1], values**2)
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * np.sqrt(max(p.shape))
    else:
        scale = np.sqrt(max(1, p.shape[0] / p.shape[1]))
    return p - lr * weight_decay * p - lr * scale * (left * values) @ right


def lbfgs(
    x: Array,
    objective: Any,
    state: State,
    lr: float = 1,
    max_iter: int = 20,
    max_eval: int | None = None,
    tolerance_grad: float = 1e-7,
    tolerance_change: float = 1e-9,
    history_size: int = 100,
    line_search_fn: str | None = None,
) -> Any:
    """Take all the parameters as one vector, and the objective in place of a gradient.

    A line search may stop anywhere that meets the strong Wolfe conditions. So the reference takes
    the optimizer's own step length if that meets them, which needs ``max_iter=1``.
    """
    history, evaluations = state.setdefault("history", []), max_eval or max_iter * 5 // 4
    for iteration in range(max_iter):
        g = objective.gradient(x)
        if np.abs(g).max() <= tolerance_grad or 0 < iteration >= evaluations - 1:
            break
        length = lr * min(1, 1 / np.abs(g).sum())
        if "last" in state:
            (s, last_g), length = state["last"], lr
            if s @ (g - last_g) > 1e-10:
                history.append((s, g - last_g))
        direction = -_inverse_hessian(history[-history_size:], x.size) @ g
        if line_search_fn:
            length = _strong_wolfe_length(objective, x, direction)
        state["last"] = length * direction, g
        if g @ direction > -tolerance_change:
            break
        x = x + length * direction
    return x


def _inverse_hessian(pairs: Sequence[tuple[Array, Array]], size: int) -> Any:
    """Apply the BFGS update for each pair of a step and the change in the gradient."""
    identity = np.eye(size)
    if not pairs:
        return identity
    s, y = pairs[-1]
    estimate = identity * (s @ y) / (y @ y)
    for s, y in pairs:
        projection = identity - np.outer(s, y) / (s @ y)
        estimate = projection @ estimate @ projection.T + np.outer(s, s) / (s @ y)
    return estimate


def _strong_wolfe_length(objective: Any, x: Array, direction: Array) -> Any:
    length = (objective.reached - x) @ direction / (direction @ direction)
    end, slope = x + length * direction, objective.gradient(x) @ direction
    has_decreased = objective.value(end) <= objective.value(x) + 1e-4 * length * slope
    # The constant is 0.9. The rest allows for a slope that was computed in 16 bits.
    is_flatter = abs(objective.gradient(end) @ direction) <= (0.9 + 4 * objective.eps) * -slope
    if not (has_decreased and is_flatter):
        raise AssertionError(f"The step length {length:.6g} fails the strong Wolfe conditions.")
    return length
