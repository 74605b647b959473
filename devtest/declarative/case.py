"""``Case``: one record of a case file, as tensors in one test's device and dtype."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import SkipTest

import numpy as np
import torch

from devtest._base.parsing import ParseError
from devtest.compare.tolerance import is_inexact
from devtest.core.equality import EqualityAssertions
from devtest.core.marks import Function
from devtest.declarative import declared
from devtest.declarative.case_files import MAX_DEPTH, TOO_DEEP, CaseRecord, parse_dtype
from devtest.declarative.declared import CastError, OutputChecker
from devtest.errors import UsageError, suggestion, with_note
from devtest.numerics.gradient_checks import Tensors, gradients_of
from devtest.opinfo.calls import clone_with_strides, describe_change
from devtest.tensors.dtype_sets import dtype_name
from devtest.tensors.tree import plain_tree, tensor_leaves

__unittest = __tracebackhide__ = True

_OUTPUT, _COTANGENT, _GRADIENT = "expected", "grad", "expected_grad"
_INDEX_KEY = re.compile(r"(.*_)?(index|indices|idx|arg|argmax|argmin)|(index|indices)_.*", re.I)
_SIZES_KEY = re.compile(r"(.*_)?(dims?|ax[ei]s|shape|sizes?|strides?|padding|dilation)", re.I)
_NOT_FINITE = re.compile(r"[-+]?\.?(nan|inf|infinity)", re.I)


class Case(Mapping[str, Any]):
    """One record of a case file, which a test under ``@cases`` takes as ``case``.

    It is a mapping of the record's keys to the values as they were written. Each test has its own
    copy.

    Attributes:
        device: The test's device.
        dtype: The test's dtype, or torch's default dtype if the test has none.
        keys_read: The keys that have been looked up. ``@cases`` reports one that is never looked up
            if it seems to be misspelled.
        is_checked: Whether ``check`` has been called.
    """

    def __init__(
        self,
        record: CaseRecord,
        test: EqualityAssertions,
        device: str,
        dtype: torch.dtype,
        indices: Collection[str],
    ) -> None:
        self.device, self.dtype = device, dtype
        self._test, self._indices = test, indices
        self.keys_read: set[str] = set()
        self.is_checked = False
        try:
            self._fields: dict[str, Any] = plain_tree(lambda x: x, record, MAX_DEPTH)
        except RecursionError:
            raise UsageError(f"The record cannot be read: {TOO_DEEP}.") from None

    def __getitem__(self, key: str) -> Any:
        self.keys_read.add(key)
        if key not in self._fields:
            raise KeyError(f"The record has no `{key}`.{suggestion(str(key), self._fields)}")
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Case({self._fields})"

    def tensor(
        self, key: str, dtype: torch.dtype | None = None, *, requires_grad: bool = False
    ) -> torch.Tensor:
        """Return a new tensor of the numbers under a key, on the test's device.

        The test is skipped if its dtype cannot represent a number, or if ``requires_grad``
        is set and the tensor is not floating.

        Args:
            key: The key in the record.
            dtype: The tensor's dtype. The default is the one that the record gives, or else int64
                for indices, bool for true and false, and the test's dtype for anything else.
            requires_grad: Whether the tensor requires grad.
        """
        try:
            tensor = self._tensor(key, dtype)
        except (ParseError, CastError) as error:
            raise UsageError(f"`{key}` is not a tensor: {error}") from None
        if requires_grad and not declared.is_floating(tensor):
            raise SkipTest(f"`{key}` has no gradient in {tensor.dtype}")
        return tensor.to(self.device).requires_grad_(requires_grad)

    def argument(self, key: str) -> Any:
        """Return the value under a key as an argument for an operator.

        A list or a table becomes a tensor, but the integers under a key such as ``dims``
        or ``shape`` stay a list. A string such as ``"nan"`` becomes a number.

        Args:
            key: The key in the record.
        """
        value = self[key]
        if isinstance(value, list | dict):
            is_sizes = _SIZES_KEY.fullmatch(key) and all(type(x) is int for x in value)
            return list(value) if is_sizes and key not in self._indices else self.tensor(key)
        if isinstance(value, str) and value.isalpha() and not _NOT_FINITE.fullmatch(value):
            return value  # Also "j", which Python would read as a number.
        try:
            return _parse_number(value)
        except ParseError:
            return value

    def check(
        self,
        op: Function | None,
        *keys: str,
        inplace: Function | None = None,
        fill: Any = None,
        outputs: Sequence[str] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        exact_dtype: bool = True,
    ) -> None:
        """Call an operator on the values of some keys, and check what the record expects.

        The expected outputs are ``expected`` and then each ``expected_*``. The expected gradient of
        an argument is ``expected_grad_<key>``, for the cotangent ``grad``. For the first floating
        argument it may be ``expected_grad``, or ``expected`` if the record has ``grad`` but no
        ``expected_grad`` key of either form.

        Args:
            op: The operator, which must not change its arguments. None checks only ``inplace``.
            *keys: The keys of its positional arguments, each converted by ``argument``.
            inplace: A variant that leaves the first output in its first argument.
            fill: If given, ``inplace`` takes an extra first argument, filled with this number.
            outputs: The keys of the expected outputs in order, if they have other names.
            atol: The absolute tolerance for floating results. Default: that of the dtype.
            rtol: The relative tolerance for floating results. Default: that of the dtype.
            exact_dtype: Whether the dtypes must match.
        """
        self.is_checked = True
        if op is None and inplace is None:
            raise UsageError("case.check was given no function. Pass `op`, `inplace` or both.")
        checker = OutputChecker(self._test, self.device, atol, rtol, exact_dtype=exact_dtype)
        check = _CaseCheck(self, checker, keys, outputs)
        extra = [] if fill is None else [check.filled_argument(fill)]
        if op is not None:
            check.run(op, [], in_place=False)
        if inplace is not None:
            check.run(inplace, extra, in_place=True)

    def _tensor(self, key: str, dtype: torch.dtype | None) -> torch.Tensor:
        table = self[key] if isinstance(self[key], dict) else {"data": self[key]}
        if "data" not in table or table.keys() - {"data", "dtype", "shape"}:
            raise ParseError("a table must have `data`, and may have `dtype` and `shape`.")
        numbers = _parse_numbers(table["data"])
        try:
            numbers = numbers.reshape(table.get("shape", numbers.shape))
        except (TypeError, ValueError) as error:
            raise ParseError(f"its `shape` does not fit: {error}.") from None
        if dtype is None and "dtype" in table:
            dtype = parse_dtype(table["dtype"])
        if dtype is None and numbers.size and all(type(x) is bool for x in numbers.ravel()):
            dtype = torch.bool
        if dtype is None and (key in self._indices or _INDEX_KEY.fullmatch(key)):
            return declared.checked_cast(numbers, torch.int64)
        if dtype in (None, self.dtype):
            return declared.cast_or_skip(numbers, self.dtype, f"`{key}`")
        return declared.checked_cast(numbers, dtype)


class _CaseCheck:
    """Implements ``Case.check``.

    Every tensor is made first, so that a record which the dtype cannot represent is skipped before
    the operator is called.
    """

    def __init__(
        self, case: Case, checker: OutputChecker, keys: Sequence[str], outputs: Sequence[str] | None
    ) -> None:
        self._case, self._checker, self._keys = case, checker, keys
        if not all(isinstance(key, str) for key in keys):
            raise UsageError(
                "case.check takes the keys of the arguments, and not their values.\n"
                'Write case.check(op, "input", "dim"), and bind the rest with functools.partial.'
            )
        self._arguments = [case.argument(key) for key in keys]
        has_cotangent = _COTANGENT in case and _COTANGENT not in keys
        output_keys, gradient_keys = _expected_keys(case, outputs, has_cotangent)
        self._names = [_output_name(key) for key in output_keys]
        if _OUTPUT in gradient_keys and outputs is None:
            self._names.insert(0, _OUTPUT)  # Keep the other outputs in their positions.
        self._outputs = {key: case.tensor(key) for key in output_keys}
        self._gradients: dict[int, torch.Tensor] = {}
        self._cotangent = None
        if gradient_keys and any(map(declared.is_floating, self._arguments)):
            self._gradients = {self._position_of(key): case.tensor(key) for key in gradient_keys}
            self._cotangent = case.tensor(_COTANGENT) if has_cotangent else None
        elif gradient_keys and is_inexact(case.dtype):
            raise UsageError(
                f"The record expects a gradient in `{gradient_keys[0]}`, but no argument is a "
                'floating tensor. Write a list, or {"data": 2.5} for a tensor of no dimensions.'
            )
        elif not output_keys:
            name = dtype_name(case.dtype)
            raise SkipTest(f"The record expects only a gradient, and {name} has none")

    def filled_argument(self, fill: Any) -> torch.Tensor:
        """Return a tensor that has the shape of the first output, and ``fill`` in every element."""
        try:
            value = declared.cast_or_skip(_parse_numbers(fill), self._case.dtype, "`fill`")
        except ParseError:
            raise UsageError(
                f"`fill` is {fill!r:.40}, but must be a number. To use a key, pass case[key]."
            ) from None
        like = next(iter(self._outputs.values()), self._cotangent)
        return value.expand(() if like is None else like.shape).contiguous().to(self._case.device)

    def run(self, op: Function, extra: list[Any], in_place: bool) -> None:
        """Call one variant on ``extra`` and copies of the arguments, and check what it did."""
        if in_place and not tensor_leaves([*extra, *self._arguments][:1]):
            raise UsageError("The first argument of `inplace` is not a tensor. Pass `fill`.")
        variant = "the in-place variant" if in_place else "the out-of-place variant"
        where = f"of {variant} on {self._case.device}"
        originals = [clone_with_strides(x) for x in self._arguments]
        variables = [originals[position].requires_grad_() for position in self._gradients]
        with with_note(f"In the call {where}."), torch.enable_grad():
            given = [*extra, *map(clone_with_strides, originals)]
            result = op(*given)
        if in_place and result is None:
            result = given[0]
        if in_place and not any(first is given[0] for first in tensor_leaves(result)[:1]):
            raise AssertionError(f"The result of {variant} is not its first argument.")
        outputs, _ = declared.match_outputs(result, self._names)
        for key, expected in self._outputs.items():
            if (name := _output_name(key)) not in outputs:
                raise AssertionError(f"The result {where} has no output for `{key}`.")
            self._checker.assert_equal(f"The output `{key}` {where}", outputs[name], expected)
        for key, now, before in zip(self._keys, given[len(extra) :], originals, strict=True):
            is_read_only = isinstance(now, torch.Tensor) and not (in_place and now is given[0])
            if is_read_only and (change := describe_change(now, before)):
                raise AssertionError(
                    f"The argument `{key}` was changed, so the call {where} is wrong.\n{change}"
                )
        if variables:
            self._check_gradients(tensor_leaves(result)[:1], variables, where)

    def _check_gradients(self, roots: Tensors, variables: Tensors, where: str) -> None:
        with with_note(f"In the backward pass {where}."):
            if not (roots and roots[0].requires_grad):
                raise AssertionError(
                    "The record has a gradient, but the output does not require grad."
                )
            cotangent = torch.ones_like(roots[0]) if self._cotangent is None else self._cotangent
            if cotangent.shape != roots[0].shape:
                shapes = f"{list(roots[0].shape)}, but `{_COTANGENT}` has {list(cotangent.shape)}"
                raise AssertionError(f"The output has the shape {shapes}.")
            gradients = gradients_of(roots, variables, [cotangent])
        for (position, expected), actual in zip(self._gradients.items(), gradients, strict=True):
            what = f"The gradient for `{self._keys[position]}` {where}"
            self._checker.assert_equal(what, actual, expected)

    def _position_of(self, key: str) -> int:
        """Return the position of the argument whose expected gradient is under ``key``."""
        floating = {
            self._keys[i]: i for i, x in enumerate(self._arguments) if declared.is_floating(x)
        }
        if key in (_GRADIENT, _OUTPUT):
            return min(floating.values())
        if (name := key.removeprefix(f"{_GRADIENT}_")) not in floating:
            raise UsageError(
                f"The record has `{key}`, but case.check was given no floating `{name}`."
                + suggestion(name, floating)
            )
        return floating[name]


def _expected_keys(
    case: Case, outputs: Sequence[str] | None, has_cotangent: bool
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


def _output_name(key: str) -> str:
    return key.removeprefix(f"{_OUTPUT}_")


def _parse_numbers(value: Any) -> Any:
    """Return an array of Python numbers, so that an integer of any size stays exact."""
    leaves = np.array(value, dtype=object)
    return np.array([*map(_parse_number, leaves.ravel())], dtype=object).reshape(leaves.shape)


def _parse_number(leaf: Any) -> Any:
    if isinstance(leaf, int | float | complex):
        return leaf
    if isinstance(leaf, list):
        raise ParseError("its rows differ in length.")
    if isinstance(leaf, str) and _NOT_FINITE.fullmatch(leaf):
        return float(leaf.replace(".", ""))
    if isinstance(leaf, str) and "j" in leaf:
        with contextlib.suppress(ValueError):
            return complex(leaf.replace(" ", ""))
    raise ParseError(
        f'{leaf!r:.40} is not a number. Only these strings are: "nan", "inf", "-inf" and complex '
        'numbers such as "1+2j".'
    )
