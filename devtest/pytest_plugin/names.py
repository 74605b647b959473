"""Selecting tests by the names that they have in the source.

pytest follows ``TestFoo::test_foo`` by looking for nodes of those names. So each name that was
typed gets a node, which hands on the tests that it stands for. Those keep their own parents, and
so their generated ids.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pytest

from devtest.errors import suggestion
from devtest.pytest_plugin.nodes import DevtestClass

Node = pytest.Item | pytest.Collector
Parts = tuple[str, ...]


class Alias(pytest.Collector):
    """One part of a typed name."""

    def __init__(
        self, *, classes: Sequence[DevtestClass], typed: Parts, rests: list[Parts], **keywords: Any
    ) -> None:
        """``typed`` is what has followed the class's name so far, and ``rests`` what follows."""
        super().__init__(**keywords)
        self._classes, self._typed, self._rests = classes, typed, rests

    @property
    def spans_classes(self) -> bool:
        return len(self._classes) > 1

    def collect(self) -> Iterator[Node]:
        if () in self._rests:
            for cls in self._classes:
                yield from cls.items_named(_joined(self._typed))
        for name, rests in _by_first_part(self._rests).items():
            typed = (*self._typed, name)
            if known := [rest for rest in rests if self._knows((*typed, *rest))]:
                yield Alias.from_parent(
                    self, name=name, classes=self._classes, typed=typed, rests=known
                )

    def _knows(self, parts: Parts) -> bool:
        return any(cls.has_test(_joined(parts)) for cls in self._classes)

    def __repr__(self) -> str:
        """pytest shows this when it finds no test of a name."""
        sources = {name for cls in self._classes for name in cls.tests_by_source}
        unknown = (rest for rest in self._rests if rest and not self._knows(self._typed + rest))
        return f"<{self.name}>" + suggestion(_joined(next(unknown, ())), sources)


def aliases(
    module: pytest.Module, classes: Iterable[DevtestClass], asked: Iterable[Parts]
) -> list[Alias]:
    """Return a node for each class name in ``asked`` that some of ``classes`` answer to."""
    by_name = defaultdict(list)
    for cls in classes:
        for name in cls.class_names:
            by_name[name].append(cls)
    return [
        Alias.from_parent(module, name=name, classes=by_name[name], typed=(), rests=rests)
        for name, rests in _by_first_part(asked).items()
        if name in by_name
    ]


def _by_first_part(names: Iterable[Parts]) -> dict[str, list[Parts]]:
    grouped = defaultdict(list)
    for first, *rest in filter(None, names):
        grouped[first].append(tuple(rest))
    return grouped


def _joined(parts: Parts) -> str:
    """A generated name may itself hold ``::``, as one made from ``"aten::add"`` does."""
    return "::".join(parts)
