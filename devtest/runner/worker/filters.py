"""Choosing tests by keyword, device, dtype and operator."""

import dataclasses
from collections.abc import Collection, Iterable

import torch

from devtest.core.generation.axes import Axis
from devtest.core.generation.variants import Variant, generated_device_type, variant_of
from devtest.core.marks import Misuse, marks_of
from devtest.devices.selection import parse_required, requested_by_environment
from devtest.errors import UsageError, suggestion, unknown_op
from devtest.runner.protocol import Selection
from devtest.runner.worker.keywords import Matcher, compile_keywords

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
class Filter:
    """What a test must meet to be run. An empty field allows every test."""

    keywords: Collection[Matcher] = ()
    """At least one must match."""
    devices: Collection[str] = ()
    """As with the environment variable, tests that have no device type stay."""
    dtypes: Collection[torch.dtype] = ()
    ops: Collection[str] = ()
    needs_op: bool = False
    ops_seen: set[str] = dataclasses.field(default_factory=set, init=False)

    @classmethod
    def of(cls, typed: Selection) -> "Filter":
        """Read the flags, or raise."""
        requested_by_environment()  # A bad variable is an error even with no template here.
        return cls(
            keywords=[compile_keywords(expression) for expression in typed.keywords],
            devices=parse_required(typed.devices, "--device"),
            dtypes=parse_dtypes(typed.dtypes),
            ops=typed.ops,
            needs_op=typed.needs_op,
        )

    def __bool__(self) -> bool:
        return bool(self.keywords or self.devices or self.dtypes or self.ops or self.needs_op)

    def allows(self, cls: type, name: str) -> bool:
        """Judge a test by its class and name, without building its method."""
        if self.dtypes or self.ops or self.needs_op:
            variant = variant_of(cls, name)
            if not (self._allows_arguments(variant) if variant else _is_misused(cls, name)):
                return False
        if self.devices and generated_device_type(cls, name) not in (None, *self.devices):
            return False
        return self._allows_name(f"{cls.__module__}.{cls.__qualname__}.{name}")

    def allows_plain(self, full_name: str) -> bool:
        """Judge a test that devtest knows only by name."""
        return not (self.dtypes or self.ops or self.needs_op) and self._allows_name(full_name)

    def _allows_name(self, full_name: str) -> bool:
        return not self.keywords or any(matches(full_name) for matches in self.keywords)

    def check_ops(self) -> None:
        """Raise if ``--op`` named an operator that none of the judged tests has."""
        for name in self.ops:
            if name not in self.ops_seen:
                raise unknown_op(name, self.ops_seen)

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
    """A template that was not expanded may have been meant for what is asked, so it must show."""
    return any(isinstance(mark, Axis | Misuse) for mark in marks_of(getattr(cls, name)))
