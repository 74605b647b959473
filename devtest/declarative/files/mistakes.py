"""Keys of a record that would be ignored by mistake: misspelled ones, and nested records.

A record may have any keys of its own, such as ``dtype`` beside devtest's ``dtypes``. So a key that
could be the user's is a mistake only if the test does not read it.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from devtest._base.parsing import excerpt, folded, is_near_miss
from devtest.core.marks import Function
from devtest.declarative.files.case import Case
from devtest.declarative.files.records import names_dtypes
from devtest.errors import UsageError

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
