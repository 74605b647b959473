"""What a run left behind, whatever the format that it is read from."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeGuard

from devtest.errors import UsageError
from devtest.modeldiff.leaves import is_numbers, on_host
from devtest.modeldiff.sources import InMemory, Source

Tags = tuple[tuple[str, str], ...]
Sharding = int | Literal["sum", "replicated"]
"""How the ranks' tensors make one: the dim to concatenate along, or a word."""
Placement = tuple[tuple[Sharding, int], ...]
"""For each dim of a mesh of ranks, outermost first, the sharding and this rank's position."""

UNNAMED = "tensor"
"""The name of a value that is all that its file holds."""


class Unreadable(NamedTuple):
    reason: str


Value = Source | str | Unreadable
"""What is not numbers is kept as text."""


class Key(NamedTuple):
    """What makes two runs' values counterparts."""

    name: str
    step: int = 0
    tags: Tags = ()
    call: int = 0
    """How many values with the same name, step and tags came before on this rank."""
    rank: int | None = None
    """None once the ranks are joined."""

    def __str__(self) -> str:
        notes = [f"step={self.step}"] * bool(self.step) + [f"{k}={v}" for k, v in self.tags]
        notes += [f"call={self.call}"] * bool(self.call)
        notes += [f"rank={self.rank}"] * (self.rank is not None)
        return f"{self.name} [{' '.join(notes)}]" if notes else self.name


class Entry(NamedTuple):
    key: Key
    value: Value
    placement: Placement = ()


class Run(NamedTuple):
    entries: list[Entry]
    is_ordered: bool
    """Whether the entries are in order of execution."""
    notes: tuple[str, ...] = ()

    @property
    def ranks(self) -> set[int | None]:
        return {entry.key.rank for entry in self.entries}


def numbered(entries: Iterable[Entry]) -> list[Entry]:
    """Tell entries of one key apart, by counting the calls."""
    counts: Counter[Key] = Counter()
    result = []
    for entry in entries:
        call = counts[entry.key]
        counts[entry.key] += 1
        result.append(entry._replace(key=entry.key._replace(call=call)) if call else entry)
    return result


def value_of(leaf: object) -> Value:
    return InMemory.of(on_host(leaf)) if is_numbers(leaf) else repr(leaf)


def is_sharding(value: object) -> TypeGuard[Sharding]:
    return type(value) is int or value in ("sum", "replicated")


def checked_sharding(value: object, where: str) -> Sharding:
    if is_sharding(value):
        return value
    raise UsageError(f"{where} must be a dim, 'sum' or 'replicated', not {value!r}.")
