"""``-k``: unittest's patterns, combined with ``and``, ``or``, ``not`` and parentheses."""

import fnmatch
import re
from collections.abc import Callable

from devtest.errors import UsageError

Matcher = Callable[[str], bool]

_OPERATORS = ("and", "or", "not")
_MOST_NESTING = 100


def compile_keywords(expression: str) -> Matcher:
    """Return a test of a full name, such as ``module.TestFooCPU.test_bar_cpu``.

    A pattern is a substring, or a glob if it has a ``*``. Text with no operator in it is a single
    pattern, so that it can match a name with spaces or parentheses.
    """
    tokens = re.findall(r"[()]|[^\s()]+", expression)
    if not any(token in _OPERATORS for token in tokens):
        literal = _pattern(expression)
        inner = re.fullmatch(r"\s*\(\s*([^\s()]+)\s*\)\s*", expression)
        return _pattern(inner[1]) if inner else literal
    return _Parser(expression, tokens).parse()


def _pattern(text: str) -> Matcher:
    if "*" not in text:
        return lambda name: text in name
    return lambda name: fnmatch.fnmatchcase(name, text)


class _Parser:
    def __init__(self, expression: str, tokens: list[str]) -> None:
        self._expression, self._tokens = expression, tokens[::-1]

    def parse(self) -> Matcher:
        matcher = self._any(0)
        if self._tokens:
            raise self._error("'and' or 'or'")
        return matcher

    def _any(self, depth: int) -> Matcher:
        terms = [self._all(depth)]
        while self._accept("or"):
            terms.append(self._all(depth))
        return lambda name: any(term(name) for term in terms)

    def _all(self, depth: int) -> Matcher:
        factors = [self._one(depth)]
        while self._accept("and"):
            factors.append(self._one(depth))
        return lambda name: all(factor(name) for factor in factors)

    def _one(self, depth: int) -> Matcher:
        if depth > _MOST_NESTING:
            raise UsageError(f"-k is nested more than {_MOST_NESTING} deep. Simplify it.")
        if self._accept("not"):
            negated = self._one(depth + 1)
            return lambda name: not negated(name)
        if self._accept("("):
            inner = self._any(depth + 1)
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
