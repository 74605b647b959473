"""``@cases``."""

import dataclasses
import functools
import inspect
import os
import re
import unittest
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from devtest._base import introspection
from devtest._base.introspection import parameter_names
from devtest._base.parsing import excerpt, folded, is_near_miss
from devtest.core.generation.axes import Axis, ParamSet, Template
from devtest.core.generation.variants import dtypes_in
from devtest.core.marks import Decorator, Function, Mark, MarkContext, decorator_factory
from devtest.core.testcase import TestCase
from devtest.declarative.case import Case
from devtest.declarative.case_files import Record, names_dtypes, records_in
from devtest.devices.registry import device_types, devices_of
from devtest.errors import UsageError, suggestion
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True


@decorator_factory
def cases(path: str | os.PathLike[str], *, indices: str | Iterable[str] = ()) -> Axis:
    """Generate one test for each record of a file, which the template takes as ``case``.

    The file is JSON, JSON Lines, TOML or YAML, and ``path`` starts from the folder of the file that
    calls this. A record's ``name`` goes into the test's. Its ``dtypes`` and ``skip`` make skips.
    ``indices`` adds to the keys whose tensors are int64, such as ``index`` and ``expected_arg``.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{path!r:.40} is not a path.\nFor values in the code, use @parametrize.")
    records = records_in(_folder_of_caller() / path)
    indices = [indices] if isinstance(indices, str) else list(indices)
    for key in indices:
        if not any(key in record.fields for record in records):
            known = {name for record in records for name in record}
            raise UsageError(f"No record has the index key {key!r}.{suggestion(key, known)}")
    marks = (_Binding(indices),)
    return _Cases([ParamSet(record.label, {"case": record}, marks) for record in records])


def _folder_of_caller() -> Path:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("devtest."):
        frame = frame.f_back
    file = frame and frame.f_globals.get("__file__")
    return Path(file).absolute().parent if file else Path.cwd()


@dataclasses.dataclass(frozen=True, eq=False)
class _Cases(Axis):
    rows: Sequence[ParamSet]

    def param_sets(self, site: Template) -> Sequence[ParamSet]:
        if not ("case" in parameter_names(site.function) or _takes_any_keyword(site.function)):
            raise UsageError("has @cases but takes no `case` argument.\nAdd it, or remove @cases.")
        return self.rows


def _takes_any_keyword(function: Function) -> bool:
    parameters = introspection.signature(function, follow_wrapped=False).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


@dataclasses.dataclass(frozen=True, eq=False)
class _Binding(Mark):
    """Gives a test its record as a ``Case``, once its device and dtype are known."""

    indices: Collection[str]

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        record: Record = context.arguments["case"]
        dtypes = [each for each in dtypes_in(context.arguments) if isinstance(each, torch.dtype)]
        dtypes = dtypes or [torch.get_default_dtype()]
        suspects = list(suspects_in(record.fields))
        if not any(suspect.is_certain for suspect in suspects):
            if record.skip:
                return [unittest.skip(record.skip)]
            if record.dtypes is not None and not record.dtypes.issuperset(dtypes):
                names = ", ".join(map(dtype_name, dtypes))
                return [unittest.skip(f"The record's `dtypes` leave out {names}")]
        return [functools.partial(self._with_case, context, dtypes[0], suspects)]

    def _with_case(
        self,
        context: MarkContext,
        dtype: torch.dtype,
        suspects: "list[Suspect]",
        function: Function,
    ) -> Function:
        @functools.wraps(function)
        def test(owner: unittest.TestCase, /, *, case: Record, **arguments: Any) -> Any:
            judge = owner if isinstance(owner, TestCase) else TestCase()
            try:
                setting = case, judge, _device_of(context), dtype, self.indices
                if suspects:
                    call = functools.partial(function, owner, **arguments)
                    return WatchedCase(*setting).run_test(call, suspects)
                return function(owner, case=Case(*setting), **arguments)
            except unittest.SkipTest:
                raise
            except Exception as error:
                error.add_note(case.describe())
                raise

        return test


def _device_of(context: MarkContext) -> str:
    if device := context.arguments.get("device"):
        return str(device)
    return devices_of(device_types()[context.device_type or "cpu"])[0]


__unittest = __tracebackhide__ = True

_SETTINGS = {"name", "dtypes", "skip"}
_OTHER_FORMS = {
    "expected": ("expect", "expects", "excepted", "expectation"),
    "grad": ("grads", "gradient", "gradients"),
    "skip": ("skips", "skipped"),
    "dtypes": ("dtype", "types"),
}
"""Correct words that are written in place of a key, and that a user's own key may also be."""
_WORD = re.compile(r"[A-Z]?[^\W_A-Z]+|[A-Z]+(?![a-z])")


class Suspect(NamedTuple):
    """A key that may be a mistake."""

    key: str
    message: str
    is_certain: bool = False
    """Whether it is a mistake even if the test reads it."""
    needs_check: bool = False
    """Whether it is a mistake only in a test that calls ``Case.check``."""


class WatchedCase(Case):
    """A case that keeps track of what its test reads."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._read: set[str] = set()
        self._is_checked = False

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._read.add(str(key))
        return super().__contains__(key)

    def check(self, *arguments: Any, **options: Any) -> None:
        self._is_checked = True
        super().check(*arguments, **options)

    def run_test(self, test: Function, suspects: Sequence[Suspect]) -> Any:
        """Call ``test`` with this case, and raise ``UsageError`` if a suspect is a mistake."""
        for suspect in suspects:
            if suspect.is_certain:
                raise UsageError(suspect.message)
        try:
            result = test(case=self)
        except Exception as error:
            # The test may have failed before it came to read the key.
            if message := self._complaint(suspects):
                error.add_note(message)
            raise
        if message := self._complaint(suspects):
            raise UsageError(message)
        return result

    def _complaint(self, suspects: Sequence[Suspect]) -> str:
        return "\n".join(
            suspect.message
            for suspect in suspects
            if suspect.key not in self._read and (self._is_checked or not suspect.needs_check)
        )


def suspects_in(fields: Mapping[str, Any]) -> Iterator[Suspect]:
    for key, value in fields.items():
        meant = _meant_by(key)
        if meant and (suspect := _misspelling(fields, key, meant)):
            yield suspect
        if isinstance(value, dict):
            value = [value]
        if isinstance(value, list) and dict in map(type, value):
            yield from _nested_record(fields, key, value)


@functools.lru_cache(maxsize=1024)
def _meant_by(key: str) -> str | None:
    """Return the key of devtest's that ``key`` nearly spells, if there is one."""
    for known in (*_SETTINGS, "expected", "grad"):
        if _resembles(key, known):
            return known
    if key != "expected_grad" and folded(key) == "expectedgrad":
        return "expected_grad"
    first, *rest = _WORD.findall(key) or [""]
    if not (rest and (first == "expected" or _resembles(first, "expected"))):
        return None
    is_gradient = rest[0] == "grad" or _resembles(rest[0], "grad")
    if f"{key}_".startswith("expected_grad_") or (key.startswith("expected") and not is_gradient):
        return None  # It is read as a gradient or an output.
    return "_".join(["expected", "grad" if is_gradient else rest[0], *rest[1:]])


def _resembles(word: str, known: str) -> bool:
    return is_near_miss(word, known) or folded(word) in _OTHER_FORMS.get(known, ())


def _misspelling(fields: Mapping[str, Any], key: str, meant: str) -> Suspect | None:
    is_typo = not any(folded(key) in forms for forms in _OTHER_FORMS.values())
    if not _could_be_value_of(meant, fields[key]):
        return None
    message = f"The record has the key {excerpt(key)}. Did you mean {excerpt(meant)}?"
    if meant in _SETTINGS:
        is_certain, needs_check = is_typo and meant != "name", False
        if meant in fields and not is_certain:
            return None
    else:
        # One record does not spell the same word in two ways on purpose.
        is_mixed = not key.startswith("expected") and "expected" in fields
        is_certain = is_mixed and meant.startswith("expected_grad")
        needs_check = not is_mixed or meant == "grad"
    if not is_certain:
        message += f"\nThe test does not read it. If it is your own, read case[{excerpt(key)}]."
    return Suspect(key, message, is_certain, needs_check)


def _could_be_value_of(known: str, value: Any) -> bool:
    if known == "name":
        return isinstance(value, str)
    if known == "skip":
        return isinstance(value, str | bool)
    if known == "dtypes":
        return names_dtypes(value)
    return type(value) in (list, dict, int, float)


def _nested_record(fields: Mapping[str, Any], key: str, items: list[Any]) -> Iterator[Suspect]:
    """Find a table that repeats the record's keys. One with a value for each input does not."""
    others = fields.keys() - _SETTINGS - {key}
    for item in items:
        if not isinstance(item, dict) or item.keys() <= {"data", "dtype", "shape"}:
            continue
        shared = {name for name in others & item.keys() if _are_alike(item[name], fields[name])}
        is_whole = bool(shared) and shared == others
        is_marked = "name" in item or any(name.startswith("expected") for name in shared)
        if is_whole or (is_marked and len(shared) > 1):
            message = (
                f"The key {excerpt(key)} holds what looks like another record, which would never "
                "run.\nMove it level with this record. If it is data of your own, read "
                f"case[{excerpt(key)}]."
            )
            # A skipped test reads nothing, and would hide the inner record.
            yield Suspect(key, message, is_certain=is_marked and bool(fields.get("skip")))
            return


def _are_alike(first: object, second: object) -> bool:
    return all(isinstance(first, kind) == isinstance(second, kind) for kind in (list | dict, str))
