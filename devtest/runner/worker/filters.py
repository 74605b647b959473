"""Choosing tests by keyword, device, dtype and operator."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Collection, Iterable

import torch

from devtest._base.settings import RunConfig
from devtest.core.generation import Axis
from devtest.core.generation.variants import Variant, generated_device_type, variant_of
from devtest.core.marks import Misuse, marks_of
from devtest.devices.registry import parse_required, requested_by_environment
from devtest.errors import UsageError, check_ops, suggestion

Matcher = Callable[[str], bool]

_OPERATORS = ("and", "or", "not")
_MAX_NESTING = 100


def compile_keywords(expression: str) -> Matcher:
    """Compile ``-k`` to a predicate on full names, such as ``module.TestFooCPU.test_bar_cpu``.

    Patterns are combined with ``and``, ``or``, ``not`` and parentheses. As in unittest, a pattern
    is a substring, or a glob if it has a ``*``. Text without an operator is a single pattern, so
    that it can match a name with spaces or parentheses.
    """
    tokens = re.findall(r"[()]|[^\s()]+", expression)
    if not any(token in _OPERATORS for token in tokens):
        inner = re.fullmatch(r"\s*\(\s*([^\s()]+)\s*\)\s*", expression)
        return _pattern(inner[1] if inner else expression)
    return _KeywordParser(expression, tokens).parse()


def _pattern(text: str) -> Matcher:
    if "*" not in text:
        return lambda name: text in name
    return lambda name: fnmatch.fnmatchcase(name, text)


class _KeywordParser:
    """A recursive-descent parser in which ``not`` binds tightest and ``or`` loosest."""

    def __init__(self, expression: str, tokens: list[str]) -> None:
        self._expression, self._tokens = expression, tokens[::-1]

    def parse(self) -> Matcher:
        matcher = self._parse_or(0)
        if self._tokens:
            raise self._error("'and' or 'or'")
        return matcher

    def _parse_or(self, depth: int) -> Matcher:
        terms = [self._parse_and(depth)]
        while self._accept("or"):
            terms.append(self._parse_and(depth))
        return lambda name: any(term(name) for term in terms)

    def _parse_and(self, depth: int) -> Matcher:
        factors = [self._parse_operand(depth)]
        while self._accept("and"):
            factors.append(self._parse_operand(depth))
        return lambda name: all(factor(name) for factor in factors)

    def _parse_operand(self, depth: int) -> Matcher:
        if depth > _MAX_NESTING:
            raise UsageError(f"-k is nested more than {_MAX_NESTING} deep. Simplify it.")
        if self._accept("not"):
            negated = self._parse_operand(depth + 1)
            return lambda name: not negated(name)
        if self._accept("("):
            inner = self._parse_or(depth + 1)
            if not self._accept(")"):
                raise self._error("')'")
            return inner
        if not self._tokens or self._tokens[-1] in (*_OPERATORS, ")"):
            raise self._error("a pattern")
        return _pattern(self._tokens.pop())

    def _accept(self, token: str) -> bool:
        return self._tokens[-1:] == [token] and bool(self._tokens.pop())

    def _error(self, wanted: str) -> UsageError:
        found = repr(self._tokens[-1]) if self._tokens else "the end"
        return UsageError(f"-k {self._expression!r}: expected {wanted}, but found {found}.")


_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


def parse_dtypes(names: Iterable[str]) -> set[torch.dtype]:
    """Read names such as ``float32``, ``half`` or ``torch.bfloat16``."""
    folded = [name.casefold().removeprefix("torch.") for name in names]
    for name in folded:
        if name not in _DTYPES:
            raise UsageError(
                f"--dtype names {name!r}, which is not a dtype.{suggestion(name, _DTYPES)}"
            )
    return {_DTYPES[name] for name in folded}


@dataclasses.dataclass(frozen=True)
class TestFilter:
    """The conditions that a test must meet to be run. An empty field allows every test."""

    keywords: Collection[Matcher] = ()
    """At least one must match."""
    devices: Collection[str] = ()
    """As with the environment variable, tests without a device type are kept."""
    dtypes: Collection[torch.dtype] = ()
    ops: Collection[str] = ()
    needs_op: bool = False
    ops_seen: set[str] = dataclasses.field(default_factory=set, init=False)
    """The operators of all the tests that ``allows`` has been asked about."""

    @classmethod
    def from_config(cls, config: RunConfig) -> "TestFilter":
        """Check and convert the names in ``config``. A wrong one is a ``UsageError``."""
        requested_by_environment()  # A bad variable is an error even with no template here.
        return cls(
            keywords=[compile_keywords(expression) for expression in config.keywords],
            devices=parse_required(config.devices, "--device"),
            dtypes=parse_dtypes(config.dtypes),
            ops=config.ops,
            needs_op=config.only_op_tests,
        )

    def __bool__(self) -> bool:
        return bool(self.keywords or self.devices or self.dtypes or self.ops or self.needs_op)

    def allows(self, cls: type, name: str) -> bool:
        """Say whether to run a test, without building its method."""
        if self.dtypes or self.ops or self.needs_op:
            variant = variant_of(cls, name)
            if not (self._allows_arguments(variant) if variant else _is_misused(cls, name)):
                return False
        if self.devices and generated_device_type(cls, name) not in (None, *self.devices):
            return False
        return self._allows_name(f"{cls.__module__}.{cls.__qualname__}.{name}")

    def allows_plain(self, full_name: str) -> bool:
        """Say whether to run a pytest test that devtest knows only by name."""
        return not (self.dtypes or self.ops or self.needs_op) and self._allows_name(full_name)

    def _allows_name(self, full_name: str) -> bool:
        return not self.keywords or any(matches(full_name) for matches in self.keywords)

    def check_ops(self) -> None:
        """Raise if ``--op`` named an operator that none of the tests seen so far has."""
        check_ops(self.ops, self.ops_seen)

    def _allows_arguments(self, variant: Variant) -> bool:
        if self.ops or self.needs_op:
            names = variant.operator_names
            self.ops_seen.update(names)
            if not names or (self.ops and names.isdisjoint(self.ops)):
                return variant.is_misuse
        dtypes = variant.dtypes
        wanted = not self.dtypes or any(dtype is each for dtype in dtypes for each in self.dtypes)
        return wanted or variant.is_misuse


def _is_misused(cls: type, name: str) -> bool:
    """Keep a template that was not expanded: it might have matched, so its error must be shown."""
    return any(isinstance(mark, Axis | Misuse) for mark in marks_of(getattr(cls, name)))
