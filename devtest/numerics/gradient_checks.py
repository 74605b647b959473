"""Running a backward pass, and checking its gradients against finite differences.

``gradcheck`` and ``gradgradcheck`` wrap torch's functions, and add the search in ``jacobian.py``.
``OpTest.check_grad`` is built on ``check_weighted_gradient`` and ``gradient_tolerance``.
``check_op`` differentiates a NumPy reference instead, with ``finite_difference.py``.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.gradcheck import FAST_FAIL_SLOW_OK_MSG, GradcheckError

from devtest._base import settings
from devtest.compare.tolerance import default_tolerance, is_inexact
from devtest.numerics.jacobian import GradcheckTolerance, find_wrong_entry, is_checkable

GRADCHECK_NONDET_TOL = 1e-12
"""A ``nondet_tol`` for a backward pass that sums in a nondeterministic order."""

Tensors = Sequence[torch.Tensor]

_DEFAULTS = GradcheckTolerance()
_EPS32, _EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps
_FLOAT32_STEP = _EPS32 ** (1 / 3)  # At this step, rounding and curvature cause equal errors.
_PERTURBATION = 1e-9  # A relative change after which no input is a float32 value.
_MIN_GRADIENT_SCALE = 1e-3
_ROUNDINGS = 4


def gradcheck(fn: Callable[..., Any], inputs: Any, **kwargs: Any) -> bool:
    """Check the gradient of ``fn(*inputs)`` against finite differences.

    This is ``torch.autograd.gradcheck`` with other defaults and a stricter fast mode. torch's fast
    mode can miss a backward pass that puts the right values in the wrong places, so dense inputs in
    double precision are first searched for a wrong entry of the Jacobian. If torch's fast mode
    fails but its exhaustive mode passes, the check passes.

    Args:
        fn: A function that returns a tensor or a tuple of tensors.
        inputs: Its argument, or a tuple of its arguments. Those that require grad are checked, and
            should be float64 or complex128.
        **kwargs: Any keyword of ``torch.autograd.gradcheck``, of which the main ones follow.

    Keyword Args:
        eps: The step of the finite differences. Default: 1e-6.
        atol: The absolute tolerance for an entry of the Jacobian. Default: 1e-5.
        rtol: The relative tolerance. Default: 1e-3.
        nondet_tol: How much two runs of the backward pass may differ. Default: 0.
        raise_exception: If False, return False instead of raising. Default: True.
        fast_mode: Check along random directions, not entry by entry. Default: True, unless
            ``PYTORCH_TEST_WITH_SLOW_GRADCHECK`` is set.
        check_batched_grad: Also check the backward pass under ``vmap``. Default: True.
        check_undefined_grad: Also check it with undefined output gradients. Default: True.
        check_backward_ad: Check reverse mode. Default: True.
        check_forward_ad: Check forward mode. Default: False.

    Returns:
        Whether the check passed.

    Raises:
        torch.autograd.gradcheck.GradcheckError: If the gradient is wrong.

    Example:
        >>> from devtest import gradcheck
        >>> x = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64, requires_grad=True)
        >>> gradcheck(torch.sin, (x,))
        True
        >>> gradcheck(lambda x: x * x.detach(), (x,), raise_exception=False)
        False
    """
    arguments = _as_tuple(inputs)
    search = partial(find_wrong_entry, lambda: _as_tuple(fn(*arguments)), arguments)
    check = partial(torch.autograd.gradcheck, fn, inputs)
    return _run_checks(check, search, "check_backward_ad", arguments, kwargs)


def gradgradcheck(
    fn: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **kwargs: Any
) -> bool:
    """Check the second derivative of ``fn(*inputs)``, as ``gradcheck`` checks the first.

    Args:
        fn: A function that returns a tensor or a tuple of tensors.
        inputs: Its argument, or a tuple of its arguments.
        grad_outputs: The gradients of the outputs. By default they are random.
        **kwargs: Any keyword of ``torch.autograd.gradgradcheck``, with ``gradcheck``'s defaults.

    Returns:
        Whether the check passed.
    """
    arguments = _as_tuple(inputs)

    def search(tolerance: GradcheckTolerance) -> str | None:
        results = _as_tuple(fn(*arguments))
        places = [i for i, y in enumerate(results) if getattr(y, "requires_grad", False)]
        chosen = [i for i in places if is_checkable(results[i])]
        variables = list(filter(is_checkable, arguments))
        if not (chosen and variables):
            return None
        if grad_outputs is None:
            outputs = [results[i] for i in chosen]
            drawn = random_cotangents(outputs, torch.Generator().manual_seed(0))
            cotangents = [v.to(y).requires_grad_() for v, y in zip(drawn, outputs, strict=True)]
        else:
            chosen, cotangents = places, list(_as_tuple(grad_outputs))

        def gradient() -> Tensors:
            results = _as_tuple(fn(*arguments))
            roots = [results[i] for i in chosen]
            return torch.autograd.grad(
                roots, variables, cotangents, create_graph=True, allow_unused=True
            )

        return find_wrong_entry(gradient, (*arguments, *cotangents), tolerance)

    check = partial(torch.autograd.gradgradcheck, fn, inputs, grad_outputs)
    return _run_checks(check, search, "check_rev_over_rev", arguments, kwargs)


def _run_checks(
    check: Callable[..., bool],
    search: Callable[[GradcheckTolerance], str | None],
    search_flag: str,
    inputs: Sequence[Any],
    given: dict[str, Any],
) -> bool:
    """Run the search, unless the option ``search_flag`` is off, and then torch's check.

    The search comes first because torch builds the whole Jacobian to describe a failure.
    """
    is_slow = settings.env_flag("PYTORCH_TEST_WITH_SLOW_GRADCHECK")
    defaults = {"check_batched_grad": True, "fast_mode": not is_slow}
    # None also stands for the default, since an OpInfo's flags may be None.
    options = given | {key: value for key, value in defaults.items() if given.get(key) is None}
    if not options["fast_mode"]:
        return check(**options)
    tolerance = _DEFAULTS._replace(**{key: given[key] for key in _DEFAULTS._fields if key in given})
    devices = [x.device for x in inputs if is_checkable(x) and not x.is_cpu]
    device_type = devices[0].type if devices else "cpu"
    try:
        with torch.random.fork_rng(devices, device_type=device_type), np.errstate(all="ignore"):
            mismatch = search(tolerance) if options.get(search_flag, True) else None
    except RuntimeError:
        if check(**options):  # torch has a better message for an invalid input or backward.
            raise
        return False
    try:
        if mismatch:
            raise GradcheckError(mismatch)
        return check(**options | {"raise_exception": True})
    except GradcheckError as error:
        if FAST_FAIL_SLOW_OK_MSG not in str(error):
            if options.get("raise_exception", True):
                raise
            return False
    return check(**options | {"fast_mode": False})


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


# Backward passes with chosen cotangents


def random_cotangents(outputs: Tensors, generator: torch.Generator) -> list[torch.Tensor]:
    """Return a CPU tensor for each floating output, with values of mixed sign and none near zero.

    With a cotangent of all ones, the gradient of a softmax would be zero everywhere.
    """

    def draw(output: torch.Tensor) -> torch.Tensor:
        shape = (*output.shape, 2) if output.is_complex() else output.shape
        values = torch.rand(shape, generator=generator, device="cpu").sub_(0.5)
        values.add_(values.sign(), alpha=0.5)
        values = torch.view_as_complex(values.float()) if output.is_complex() else values
        return values.to(output.dtype)

    return [draw(output) for output in outputs if is_inexact(output.dtype)]


def gradients_of(outputs: Tensors, variables: Tensors, cotangents: Tensors) -> Tensors:
    """Return dense gradients for the cotangents. An unused variable gets zeros."""
    pairs = [(y, v.to(y)) for y, v in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in variables]
    roots, seeds = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(roots, variables, seeds, materialize_grads=True)
    return [gradient.to_dense() for gradient in gradients]


# The numerics of OpTest.check_grad


def check_weighted_gradient(
    fn: Callable[[torch.Tensor], Tensors],
    x: torch.Tensor,
    cotangents: Tensors,
    gradient: torch.Tensor,
    step: float | None,
    rtol: float,
    atol: float,
) -> None:
    """Run ``gradcheck`` on the sum of the outputs of ``fn``, weighted by ``cotangents``.

    ``fn`` is given ``x`` on the CPU in double precision, but may compute in single precision.
    ``gradient`` is what autograd gives, and only sets the scale of the absolute tolerance.
    """
    weights, point = _as_real_vector(cotangents), widen(x.cpu())
    # The whole gradient of a mean may be below gradcheck's usual atol.
    atol = max(atol, _DEFAULTS.atol * min(max(_max_abs(gradient), _MIN_GRADIENT_SCALE), 1))

    def terms(x: torch.Tensor) -> torch.Tensor:
        return _as_real_vector(fn(x)).where(weights != 0, 0)

    def check(step: float, eps: float, **options: Any) -> None:
        noise = _ROUNDINGS * eps * float(nearby.norm()) / step
        gradcheck(
            lambda x: terms(x) @ weights,
            (point.clone().requires_grad_(),),
            eps=step,
            rtol=rtol,
            atol=atol + noise,
            nondet_tol=GRADCHECK_NONDET_TOL + noise,
            check_batched_grad=False,
            check_undefined_grad=False,
            **options,
        )

    nearby = terms(point * (1 + _PERTURBATION)).detach().nan_to_num(0, 0, 0)
    try:
        check(step or _DEFAULTS.eps, _EPS64)
    except GradcheckError:
        # If every output is a float32 value, the function computes in single precision.
        if not nearby.float().double().equal(nearby):
            raise
        check(step or _FLOAT32_STEP, _EPS32, fast_mode=False)


def gradient_tolerance(
    dtype: torch.dtype, expected: torch.Tensor, outputs: Tensors, cotangents: Tensors
) -> tuple[float, float]:
    """Return the ``atol`` and ``rtol`` that rounding explains in a gradient of ``dtype``.

    An element may be a small difference of terms that are as large as the largest element. If every
    element is nearly zero, those terms are taken to be as large as the cotangents.
    """
    unit, largest = max(map(_max_abs, cotangents)), _max_abs(expected)
    floor = _DEFAULTS.atol * unit
    eps = max(torch.finfo(each).eps for each in (dtype, *(y.dtype for y in outputs)))
    atol = max(floor, _ROUNDINGS * eps * (largest if largest > floor else unit))
    return atol, default_tolerance(dtype, dtype).rtol


def widen(x: torch.Tensor, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """Cast a real tensor to ``dtype``, and a complex one to its complex counterpart."""
    return x.to(dtype.to_complex() if x.is_complex() else dtype)


def _max_abs(x: torch.Tensor) -> float:
    sizes = widen(x.detach().cpu()).abs().nan_to_num(0, 0, 0)
    return float(sizes.max()) if sizes.numel() else 0.0


def _as_real_vector(tensors: Tensors) -> torch.Tensor:
    """Return all the real and imaginary parts as one float64 vector on the CPU."""
    wide = (widen(x.cpu().to_dense()).resolve_conj() for x in tensors)
    return torch.cat([(torch.view_as_real(x) if x.is_complex() else x).flatten() for x in wide])
