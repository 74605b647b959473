"""What ``Case.check`` does: read a record's expectations, then hold each variant to them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from unittest import SkipTest

import torch

from devtest.compare.tolerance import is_inexact
from devtest.core.global_state import with_note
from devtest.core.marks import Function
from devtest.declarative.judging import Judge, is_floating, match_outputs
from devtest.errors import UsageError, suggestion
from devtest.numerics.backward import gradients_of
from devtest.opcheck.checks.consistency import clone_with_strides, describe_change, tensors_in
from devtest.tensors.dtype_sets import dtype_name

if TYPE_CHECKING:
    from devtest.declarative.files.case import Case

__unittest = __tracebackhide__ = True

_OUTPUT, _COTANGENT, _GRADIENT = "expected", "grad", "expected_grad"


class Check:
    """Every tensor is made first, so that a record which the dtype cannot hold calls nothing."""

    def __init__(
        self, case: "Case", judge: Judge, keys: Sequence[str], outputs: Sequence[str] | None
    ) -> None:
        self._case, self._judge, self._keys = case, judge, keys
        if not all(isinstance(key, str) for key in keys):
            raise UsageError(
                "case.check takes the keys of the arguments, and not their values.\n"
                'Write case.check(op, "input", "dim"), and bind the rest with functools.partial.'
            )
        self._arguments = [case.argument(key) for key in keys]
        has_cotangent = _COTANGENT in case and _COTANGENT not in keys
        output_keys, gradient_keys = _expectations(case, outputs, has_cotangent)
        self._names = [_field(key) for key in output_keys]
        if _OUTPUT in gradient_keys and outputs is None:
            self._names.insert(0, _OUTPUT)  # The others keep their places.
        self._outputs = {key: case.tensor(key) for key in output_keys}
        self._gradients: dict[int, torch.Tensor] = {}
        self._cotangent = None
        if gradient_keys and any(map(is_floating, self._arguments)):
            self._gradients = {self._slot_of(key): case.tensor(key) for key in gradient_keys}
            self._cotangent = case.tensor(_COTANGENT) if has_cotangent else None
        elif gradient_keys and is_inexact(case.dtype):
            raise UsageError(
                f"The record expects a gradient in `{gradient_keys[0]}`, but no argument is a "
                'floating tensor. Write a list, or {"data": 2.5} for a tensor of no dimensions.'
            )
        elif not output_keys:
            raise SkipTest(
                f"The record expects only a gradient, and {dtype_name(case.dtype)} has none"
            )

    def out_of_place(self, op: Function) -> None:
        self._run("the out-of-place variant", op, [], in_place=False)

    def in_place(self, op: Function, filling: torch.Tensor | None) -> None:
        extra = []
        if filling is not None:
            like = next(iter(self._outputs.values()), self._cotangent)
            extra = [filling.expand(() if like is None else like.shape).contiguous()]
        extra = [x.to(self._case.device) for x in extra]
        if not tensors_in([*extra, *self._arguments][:1]):
            raise UsageError("The first argument of `inplace` is no tensor. Pass `fill` for one.")
        self._run("the in-place variant", op, extra, in_place=True)

    def _run(self, variant: str, op: Function, extra: list[Any], in_place: bool) -> None:
        where = f"of {variant} on {self._case.device}"
        originals = [clone_with_strides(x) for x in self._arguments]
        variables = [originals[slot].requires_grad_() for slot in self._gradients]
        with with_note(f"In the call {where}."), torch.enable_grad():
            given = [*extra, *map(clone_with_strides, originals)]
            result = op(*given)
        if in_place:
            result = _with_target(result, given[0], variant)
        outputs, _ = match_outputs(result, self._names)
        for key, expected in self._outputs.items():
            if _field(key) not in outputs:
                raise AssertionError(f"The result {where} has no output for `{key}`.")
            self._judge.hold(f"The output `{key}` {where}", outputs[_field(key)], expected)
        for key, now, before in zip(self._keys, given[len(extra) :], originals, strict=True):
            is_read_only = isinstance(now, torch.Tensor) and not (in_place and now is given[0])
            if is_read_only and (change := describe_change(now, before)):
                raise AssertionError(
                    f"The argument `{key}` was changed, so the call {where} is wrong.\n{change}"
                )
        if variables:
            with with_note(f"In the backward pass {where}."):
                gradients = self._backward(tensors_in(result)[:1], variables)
            for (slot, expected), actual in zip(self._gradients.items(), gradients, strict=True):
                self._judge.hold(f"The gradient for `{self._keys[slot]}` {where}", actual, expected)

    def _backward(
        self, roots: list[torch.Tensor], variables: list[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        if not (roots and roots[0].requires_grad):
            raise AssertionError("The record has a gradient, but the output does not require grad.")
        cotangent = self._cotangent
        if cotangent is None:
            cotangent = torch.ones_like(roots[0])
        if cotangent.shape != roots[0].shape:
            shapes = f"{list(roots[0].shape)}, but `{_COTANGENT}` has {list(cotangent.shape)}"
            raise AssertionError(f"The output has the shape {shapes}.")
        return gradients_of(roots, variables, [cotangent])

    def _slot_of(self, key: str) -> int:
        floating = {
            name: slot
            for slot, (name, x) in enumerate(zip(self._keys, self._arguments, strict=True))
            if is_floating(x)
        }
        if key in (_GRADIENT, _OUTPUT):
            return min(floating.values())
        if (name := key.removeprefix(f"{_GRADIENT}_")) not in floating:
            raise UsageError(
                f"The record has `{key}`, but case.check was given no floating `{name}`."
                + suggestion(name, floating)
            )
        return floating[name]


def _expectations(
    case: "Case", outputs: Sequence[str] | None, has_cotangent: bool
) -> tuple[list[str], list[str]]:
    """Return the keys of a record's outputs, and those of its gradients."""
    expected = sorted((key for key in case if key.startswith(_OUTPUT)), key=_OUTPUT.__ne__)
    gradients = [key for key in expected if f"{key}_".startswith(f"{_GRADIENT}_")]
    if outputs is not None:
        expected = [outputs] if isinstance(outputs, str) else list(outputs)
    if has_cotangent and not gradients:
        if _OUTPUT not in case or _OUTPUT in (outputs or ()):
            raise UsageError(f"The record has `{_COTANGENT}`, but no `{_GRADIENT}` to go with it.")
        gradients = [_OUTPUT]
    if not (expected or gradients):
        raise UsageError(
            f"The record has no `{_OUTPUT}`, so there is nothing to check. Add it, or name the "
            f"keys with `outputs`.{suggestion(_OUTPUT, case)}"
        )
    return [key for key in expected if key not in gradients], gradients


def _with_target(result: Any, target: torch.Tensor, variant: str) -> Any:
    """The first output is the argument that was written. It need not be returned."""
    if result is None:
        return target
    if not any(first is target for first in tensors_in(result)[:1]):
        raise AssertionError(f"The result of {variant} is not its first argument.")
    return result


def _field(key: str) -> str:
    return key.removeprefix(f"{_OUTPUT}_")
