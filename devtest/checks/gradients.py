"""Checks of first and second derivatives against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.gradcheck import GradcheckError

from devtest import settings
from devtest.checks.jacobian import Limits, find_wrong_entry, is_checkable, random_like

GRADCHECK_NONDET_TOL = 1e-12
"""A ``nondet_tol`` for a backward that adds in no fixed order."""

_SLOW_KEY = "PYTORCH_TEST_WITH_SLOW_GRADCHECK"


def gradcheck(fn: Callable[..., Any], inputs: Any, **kwargs: Any) -> bool:
    """Check the gradient of ``fn(*inputs)``. It takes the keywords of ``torch.autograd.gradcheck``.

    ``check_batched_grad`` is on by default, and so is ``fast_mode`` unless
    ``PYTORCH_TEST_WITH_SLOW_GRADCHECK`` is set. In fast mode, dense inputs in double precision get
    a further check, which finds gradients that are in the wrong place.
    """
    options = _with_defaults(kwargs)
    if not torch.autograd.gradcheck(fn, inputs, **options):
        return False
    if not (options["fast_mode"] and options.get("check_backward_ad", True)):
        return True
    inputs = _as_tuple(inputs)
    with _own_randomness(inputs):
        return _search(lambda: _as_tuple(fn(*inputs)), inputs, options)


def gradgradcheck(
    fn: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **kwargs: Any
) -> bool:
    """Check the gradient of the gradient, as ``gradcheck`` checks the gradient.

    It takes the keywords of ``torch.autograd.gradgradcheck``.
    """
    options = _with_defaults(kwargs)
    if not torch.autograd.gradgradcheck(fn, inputs, grad_outputs, **options):
        return False
    if not (options["fast_mode"] and options.get("check_rev_over_rev", True)):
        return True
    inputs = _as_tuple(inputs)
    with _own_randomness(inputs):
        outputs = {i: y for i, y in enumerate(_as_tuple(fn(*inputs))) if is_checkable(y)}
        variables = list(filter(is_checkable, inputs))
        if not (outputs and variables):
            return True
        cotangents = [v.requires_grad_() for v in random_like(list(outputs.values()))]

        def gradient() -> Sequence[torch.Tensor]:
            results = _as_tuple(fn(*inputs))
            chosen = [results[i] for i in outputs]
            return torch.autograd.grad(
                chosen, variables, cotangents, create_graph=True, allow_unused=True
            )

        return _search(gradient, (*inputs, *cotangents), options)


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Fill in the keywords that are missing or None, as an ``OpInfo``'s flags may be."""
    defaults = {"check_batched_grad": True, "fast_mode": not settings.flag(_SLOW_KEY)}
    return given | {key: value for key, value in defaults.items() if given.get(key) is None}


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _own_randomness(inputs: Sequence[Any]) -> Any:
    """Return a context after which torch's generators are as if it had not run."""
    devices = [x.device for x in inputs if is_checkable(x) and not x.is_cpu]
    device_type = devices[0].type if devices else "cpu"
    return torch.random.fork_rng(devices, device_type=device_type)


def _search(
    run: Callable[[], Sequence[Any]], inputs: Sequence[Any], options: dict[str, Any]
) -> bool:
    limits = Limits(**{key: options[key] for key in Limits._fields if key in options})
    with np.errstate(all="ignore"):
        mismatch = find_wrong_entry(run, inputs, limits)
    if mismatch and options.get("raise_exception", True):
        raise GradcheckError(mismatch)
    return mismatch is None
