"""``Case``: one record, for one test's device and dtype."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import SkipTest

import numpy as np
import torch

from devtest._base.parsing import ParseError
from devtest.core.equality import EqualityAssertions
from devtest.core.marks import Function
from devtest.declarative.files.checking import Check
from devtest.declarative.files.document import DEEPEST, TOO_DEEP
from devtest.declarative.files.records import Record, dtype_named
from devtest.declarative.holding import CannotHold, held_as
from devtest.declarative.judging import Judge
from devtest.errors import UsageError, suggestion

__unittest = __tracebackhide__ = True

_INDEX_KEY = re.compile(r"(.*_)?(index|indices|idx|arg|argmax|argmin)|(index|indices)_.*", re.I)
_SIZES_KEY = re.compile(r"(.*_)?(dims?|ax[ei]s|shape|sizes?|strides?|padding|dilation)", re.I)
_NOT_FINITE = re.compile(r"[-+]?\.?(nan|inf|infinity)", re.I)


class Case(Mapping[str, Any]):
    """A record of a case file. As a mapping, it gives this test's own copy of what was written.

    Attributes:
        device: The test's device.
        dtype: The test's dtype, or else torch's default.
    """

    def __init__(
        self,
        record: Record,
        test: EqualityAssertions,
        device: str,
        dtype: torch.dtype,
        indices: Collection[str],
    ) -> None:
        self.device, self.dtype = device, dtype
        self._test, self._indices = test, indices
        self._fields: dict[str, Any] = _copied(record.fields, DEEPEST)

    def __getitem__(self, key: str) -> Any:
        if key not in self._fields:
            raise KeyError(f"The record has no `{key}`.{suggestion(str(key), self._fields)}")
        return self._fields[key]

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Case({self._fields})"

    def tensor(
        self, key: str, dtype: torch.dtype | None = None, *, requires_grad: bool = False
    ) -> torch.Tensor:
        """Return a new tensor of the numbers under ``key``, on the test's device.

        Unless ``dtype`` or the record gives one, indices are int64, true and false are bool, and
        all else has the test's dtype. If that cannot hold a number, or have a gradient that is
        asked for, the test is skipped.
        """
        try:
            tensor = self._tensor(key, dtype)
        except (ParseError, CannotHold) as error:
            raise UsageError(f"`{key}` is not a tensor: {error}") from None
        if requires_grad and not (tensor.is_floating_point() or tensor.is_complex()):
            raise SkipTest(f"`{key}` has no gradient in {tensor.dtype}")
        return tensor.to(self.device).requires_grad_(requires_grad)

    def argument(self, key: str) -> Any:
        """Return a tensor for a list or a table, a number for ``"nan"``, and all else as it is.

        The integers under a key such as ``dims`` or ``shape`` stay a list.
        """
        value = self[key]
        if isinstance(value, list | dict):
            is_sizes = _SIZES_KEY.fullmatch(key) and all(type(x) is int for x in value)
            return list(value) if is_sizes and key not in self._indices else self.tensor(key)
        if isinstance(value, str) and value.isalpha() and not _NOT_FINITE.fullmatch(value):
            return value  # Also "j", which Python would read as a number.
        try:
            return _number(value)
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
        """Call ``op`` on the ``argument`` of each key, and hold it to all that the record expects.

        The outputs are ``expected`` and then each ``expected_*``. For the cotangent ``grad``, the
        gradient of an argument is ``expected_grad_<key>``; that of the first floating one may be
        ``expected_grad``, or ``expected`` if the record has no other.

        Args:
            op: It must leave its arguments alone. None checks only ``inplace``.
            inplace: A variant that leaves the first output in its first argument.
            fill: If given, ``inplace`` takes one more argument first, filled with this number.
            outputs: The keys of the outputs in order, if they have other names.
        """
        judge = Judge(self._test, self.device, atol, rtol, exact_dtype=exact_dtype)
        if op is None and inplace is None:
            raise UsageError("case.check was given no function. Pass `op`, `inplace` or both.")
        check = Check(self, judge, keys, outputs)
        try:
            filling = None if fill is None else self._in_own_dtype("fill", _numbers(fill))
        except ParseError:
            raise UsageError(
                f"`fill` is {fill!r:.40}, but must be a number. For a key's, write case[key]."
            ) from None
        if op is not None:
            check.out_of_place(op)
        if inplace is not None:
            check.in_place(inplace, filling)

    def _tensor(self, key: str, dtype: torch.dtype | None) -> torch.Tensor:
        table = self[key] if isinstance(self[key], dict) else {"data": self[key]}
        if "data" not in table or table.keys() - {"data", "dtype", "shape"}:
            raise ParseError("a table must have `data`, and may have `dtype` and `shape`.")
        numbers = _numbers(table["data"])
        try:
            numbers = numbers.reshape(table.get("shape", numbers.shape))
        except (TypeError, ValueError) as error:
            raise ParseError(f"its `shape` does not fit: {error}.") from None
        if dtype is None and "dtype" in table:
            dtype = dtype_named(table["dtype"])
        if dtype is None and numbers.size and all(type(x) is bool for x in numbers.ravel()):
            dtype = torch.bool
        if dtype is None and (key in self._indices or _INDEX_KEY.fullmatch(key)):
            return held_as(numbers, torch.int64)
        if dtype in (None, self.dtype):
            return self._in_own_dtype(key, numbers)
        return held_as(numbers, dtype)

    def _in_own_dtype(self, key: str, numbers: Any) -> torch.Tensor:
        try:
            return held_as(numbers, self.dtype)
        except CannotHold as error:
            raise SkipTest(f"{error}, which is in `{key}`") from None


def _copied(value: Any, levels: int) -> Any:
    if not isinstance(value, list | dict):
        return value
    if levels == 0:
        raise UsageError(f"The record cannot be read: {TOO_DEEP}.")
    if isinstance(value, list):
        return [_copied(item, levels - 1) for item in value]
    return {key: _copied(item, levels - 1) for key, item in value.items()}


def _numbers(value: Any) -> Any:
    """Return an array of Python's own numbers, in which an integer of any size stays exact."""
    leaves = np.array(value, dtype=object)
    return np.array([*map(_number, leaves.ravel())], dtype=object).reshape(leaves.shape)


def _number(leaf: Any) -> Any:
    if isinstance(leaf, int | float | complex):
        return leaf
    if isinstance(leaf, list):
        raise ParseError("its rows differ in length.")
    if isinstance(leaf, str) and _NOT_FINITE.fullmatch(leaf):
        return float(leaf.replace(".", ""))
    try:
        if isinstance(leaf, str) and "j" in leaf:
            return complex(leaf.replace(" ", ""))
    except ValueError:
        pass
    raise ParseError(
        f'{leaf!r:.40} is not a number. The only strings that are: "nan", "inf", "-inf" and the '
        'likes of "1+2j".'
    )
