"""``@cases``: one test for each record of a file.

It also finds the keys of a record that would be ignored by mistake: misspelled keys, and records
nested in another. A record may have keys of the user's own, such as ``dtype`` beside devtest's
``dtypes``, so such a key is a mistake only if the test does not read it.
"""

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
from devtest._base.parsing import excerpt, folded, is_near_miss
from devtest.core.generation import Axis, ParamSet, Template
from devtest.core.generation.variants import dtypes_in
from devtest.core.marks import Decorator, Function, Mark, MarkContext, decorator_factory
from devtest.core.testcase import TestCase
from devtest.declarative.case import Case
from devtest.declarative.case_files import CaseRecord, is_dtypes_value, read_records
from devtest.devices.registry import device_types, devices_of
from devtest.errors import UsageError, suggestion
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True

_RESERVED_KEYS = {"name", "dtypes", "skip"}
_SYNONYMS = {
    "expected": ("expect", "expects", "excepted", "expectation"),
    "grad": ("grads", "gradient", "gradients"),
    "skip": ("skips", "skipped"),
    "dtypes": ("dtype", "types"),
}
"""Words that are often written in place of one of devtest's keys, but may be the user's own."""
_WORD = re.compile(r"[A-Z]?[^\W_A-Z]+|[A-Z]+(?![a-z])")


@decorator_factory
def cases(path: str | os.PathLike[str], *, indices: str | Iterable[str] = ()) -> Axis:
    """Generate one test for each record of a data file, which the test takes as ``case``.

    A record's ``name`` becomes part of the test's name. Its ``skip`` gives a reason to skip it, and
    its ``dtypes`` limit the dtypes in which it runs. See ``Case`` for how to use the other keys.

    Args:
        path: A JSON, JSON Lines, TOML or YAML file, relative to the folder of the calling file.
        indices: More keys whose tensors are int64. Keys such as ``index`` and ``expected_arg``
            already are.

    Example:
        >>> import tempfile
        >>> from devtest import TestCase, cases, instantiate_parametrized_tests
        >>> folder = tempfile.TemporaryDirectory()
        >>> path = Path(folder.name, "neg.json")
        >>> _ = path.write_text('[{"name": "pair", "x": [1, -2], "expected": [-1, 2]}]')
        >>> @instantiate_parametrized_tests
        ... class TestNeg(TestCase):
        ...     @cases(path)
        ...     def test_neg(self, case):
        ...         case.check(torch.neg, "x")
        >>> TestNeg("test_neg_pair").run().wasSuccessful()
        True
        >>> folder.cleanup()
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{path!r:.40} is not a path.\nFor values in the code, use @parametrize.")
    records = read_records(_caller_folder() / path)
    indices = [indices] if isinstance(indices, str) else list(indices)
    for key in indices:
        if not any(key in record for record in records):
            known = {name for record in records for name in record}
            raise UsageError(f"No record has the index key {key!r}.{suggestion(key, known)}")
    marks = (_CaseArgument(indices),)
    return _CasesAxis([ParamSet(record.label, {"case": record}, marks) for record in records])


def _caller_folder() -> Path:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("devtest."):
        frame = frame.f_back
    file = frame and frame.f_globals.get("__file__")
    return Path(file).absolute().parent if file else Path.cwd()


@dataclasses.dataclass(frozen=True, eq=False)
class _CasesAxis(Axis):
    """The mark that ``@cases`` attaches."""

    rows: Sequence[ParamSet]

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        parameters = introspection.signature(template.function, follow_wrapped=False).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not (takes_any or "case" in introspection.parameter_names(template.function)):
            raise UsageError("has @cases but takes no `case` argument.\nAdd it, or remove @cases.")
        return self.rows


@dataclasses.dataclass(frozen=True, eq=False)
class _CaseArgument(Mark):
    """Skips a test as its record asks, or else passes it the record as a ``Case``."""

    indices: Collection[str]

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        record: CaseRecord = context.arguments["case"]
        dtypes = [each for each in dtypes_in(context.arguments) if isinstance(each, torch.dtype)]
        dtypes = dtypes or [torch.get_default_dtype()]
        suspects = list(_suspect_keys(record))
        if not any(suspect.is_certain for suspect in suspects):
            if record.skip:
                return [unittest.skip(record.skip)]
            if record.dtypes is not None and not record.dtypes.issuperset(dtypes):
                names = ", ".join(map(dtype_name, dtypes))
                return [unittest.skip(f"The record's `dtypes` leave out {names}")]

        def pass_case(function: Function) -> Function:
            @functools.wraps(function)
            def test(owner: unittest.TestCase, /, **kwargs: Any) -> Any:
                asserter = owner if isinstance(owner, TestCase) else TestCase()
                try:
                    case = Case(record, asserter, _device_of(context), dtypes[0], self.indices)
                    return _run_test(functools.partial(function, owner, **kwargs), case, suspects)
                except Exception as error:
                    if not isinstance(error, unittest.SkipTest):
                        error.add_note(record.describe())
                    raise

            return test

        return [pass_case]


def _device_of(context: MarkContext) -> str:
    if device := context.arguments.get("device"):
        return str(device)
    return devices_of(device_types()[context.device_type or "cpu"])[0]


# Keys that would be ignored by mistake


class _SuspectKey(NamedTuple):
    """A key that may be a mistake."""

    key: str
    message: str
    is_certain: bool = False
    """Whether it is a mistake even if the test reads it."""
    only_with_case_check: bool = False
    """Whether it is a mistake only in a test that calls ``Case.check``."""


def _run_test(test: Function, case: Case, suspects: Sequence[_SuspectKey]) -> Any:
    """Call ``test(case=case)``, and raise ``UsageError`` if a suspect key is a mistake."""

    def describe_unread() -> str:
        unread = (suspect for suspect in suspects if suspect.key not in case.keys_read)
        return "\n".join(s.message for s in unread if case.is_checked or not s.only_with_case_check)

    for suspect in suspects:
        if suspect.is_certain:
            raise UsageError(suspect.message)
    try:
        result = test(case=case)
    except Exception as error:
        # The test may have failed before it read the key.
        if message := describe_unread():
            error.add_note(message)
        raise
    if message := describe_unread():
        raise UsageError(message)
    return result


def _suspect_keys(fields: Mapping[str, Any]) -> Iterator[_SuspectKey]:
    for key, value in fields.items():
        meant = _intended_key(key)
        if meant and (suspect := _misspelling(fields, key, meant)):
            yield suspect
        if isinstance(value, dict):
            value = [value]
        if isinstance(value, list) and dict in map(type, value):
            yield from _nested_record(fields, key, value)


@functools.lru_cache(maxsize=1024)
def _intended_key(key: str) -> str | None:
    """Return the built-in key that ``key`` may be a misspelling of, or None."""
    for known in (*_RESERVED_KEYS, "expected", "grad"):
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
    return is_near_miss(word, known) or folded(word) in _SYNONYMS.get(known, ())


def _misspelling(fields: Mapping[str, Any], key: str, meant: str) -> _SuspectKey | None:
    is_typo = not any(folded(key) in forms for forms in _SYNONYMS.values())
    if not _could_be_value_of(meant, fields[key]):
        return None
    message = f"The record has the key {excerpt(key)}. Did you mean {excerpt(meant)}?"
    if meant in _RESERVED_KEYS:
        is_certain, only_with_case_check = is_typo and meant != "name", False
        if meant in fields and not is_certain:
            return None
    else:
        # If the record spells "expected" correctly in one key, another spelling is likely a typo.
        has_correct_expected_too = not key.startswith("expected") and "expected" in fields
        is_certain = has_correct_expected_too and meant.startswith("expected_grad")
        only_with_case_check = not has_correct_expected_too or meant == "grad"
    if not is_certain:
        message += f"\nThe test does not read it. If it is your own, read case[{excerpt(key)}]."
    return _SuspectKey(key, message, is_certain, only_with_case_check)


def _could_be_value_of(known: str, value: Any) -> bool:
    if known == "name":
        return isinstance(value, str)
    if known == "skip":
        return isinstance(value, str | bool)
    if known == "dtypes":
        return is_dtypes_value(value)
    return type(value) in (list, dict, int, float)


def _nested_record(fields: Mapping[str, Any], key: str, items: list[Any]) -> Iterator[_SuspectKey]:
    """Yield ``key`` as a suspect if one of its ``items`` looks like a record of its own."""
    others = fields.keys() - _RESERVED_KEYS - {key}
    for item in items:
        if not isinstance(item, dict) or item.keys() <= {"data", "dtype", "shape"}:
            continue
        shared = {name for name in others & item.keys() if _are_alike(item[name], fields[name])}
        has_every_key = bool(shared) and shared == others
        looks_like_record = "name" in item or any(name.startswith("expected") for name in shared)
        if has_every_key or (looks_like_record and len(shared) > 1):
            message = (
                f"The key {excerpt(key)} holds what looks like another record, which would never "
                "run.\nMove it to the same level as this record. If it is data of your own, read "
                f"case[{excerpt(key)}]."
            )
            # A skipped test reads nothing, and would hide the inner record.
            yield _SuspectKey(key, message, looks_like_record and bool(fields.get("skip")))
            return


def _are_alike(first: object, second: object) -> bool:
    return all(isinstance(first, kind) == isinstance(second, kind) for kind in (list | dict, str))
