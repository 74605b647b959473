"""Checks of first and second derivatives against finite differences."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.gradcheck import FAST_FAIL_SLOW_OK_MSG, GradcheckError

from devtest._base import settings
from devtest.numerics.jacobian import Limits, find_wrong_entry, is_checkable, random_like

GRADCHECK_NONDET_TOL = 1e-12
"""A ``nondet_tol`` for a backward that adds in no fixed order."""

_SLOW_KEY = "PYTORCH_TEST_WITH_SLOW_GRADCHECK"


def gradcheck(fn: Callable[..., Any], inputs: Any, **kwargs: Any) -> bool:
    """Check the gradient of ``fn(*inputs)``. It takes the keywords of ``torch.autograd.gradcheck``.

    ``check_batched_grad`` is on by default, and so is ``fast_mode`` unless
    ``PYTORCH_TEST_WITH_SLOW_GRADCHECK`` is set. In fast mode, dense inputs in double precision get
    a search for a wrong entry of the Jacobian first, and an alarm that the exhaustive mode would
    not raise is dropped.
    """
    options, arguments = _with_defaults(kwargs), _as_tuple(inputs)

    def search(limits: Limits) -> str | None:
        return find_wrong_entry(lambda: _as_tuple(fn(*arguments)), arguments, limits)

    check = partial(torch.autograd.gradcheck, fn, inputs)
    return _verdict(
        check, search if options.get("check_backward_ad", True) else None, arguments, options
    )


def gradgradcheck(
    fn: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **kwargs: Any
) -> bool:
    """Check the gradient of the gradient, as ``gradcheck`` checks the gradient.

    It takes the keywords of ``torch.autograd.gradgradcheck``.
    """
    options, arguments = _with_defaults(kwargs), _as_tuple(inputs)

    def search(limits: Limits) -> str | None:
        results = _as_tuple(fn(*arguments))
        places = [i for i, y in enumerate(results) if getattr(y, "requires_grad", False)]
        chosen = [i for i in places if is_checkable(results[i])]
        variables = list(filter(is_checkable, arguments))
        if not (chosen and variables):
            return None
        if grad_outputs is None:
            cotangents = [v.requires_grad_() for v in random_like([results[i] for i in chosen])]
        else:
            chosen, cotangents = places, list(_as_tuple(grad_outputs))

        def gradient() -> Sequence[torch.Tensor]:
            outputs = _as_tuple(fn(*arguments))
            return torch.autograd.grad(
                [outputs[i] for i in chosen],
                variables,
                cotangents,
                create_graph=True,
                allow_unused=True,
            )

        return find_wrong_entry(gradient, (*arguments, *cotangents), limits)

    check = partial(torch.autograd.gradgradcheck, fn, inputs, grad_outputs)
    return _verdict(
        check, search if options.get("check_rev_over_rev", True) else None, arguments, options
    )


def _verdict(
    check: Callable[..., bool],
    search: Callable[[Limits], str | None] | None,
    inputs: Sequence[Any],
    options: dict[str, Any],
) -> bool:
    """Run the search, then torch's check, which builds the whole Jacobian to word a failure."""
    if not options["fast_mode"]:
        return check(**options)
    limits = Limits(**{key: options[key] for key in Limits._fields if key in options})
    try:
        with _own_randomness(inputs), np.errstate(all="ignore"):
            mismatch = search(limits) if search else None
    except RuntimeError:
        if check(**options):  # torch has better words for an input or a backward that it refuses.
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
