"""Faults that an operator is known to have, each described as narrowly as it can be."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from devtest.devices.registry import type_of
from devtest.errors import UsageError


@dataclasses.dataclass(frozen=True, eq=False)
class Defect:
    """A known fault. It excuses only the failures that meet every condition given.

    ``OpSuite`` still runs every input. A test whose failures are all excused is an expected
    failure, and any other failure stays red. A test in which the fault does not show passes, since
    that can depend on the seed and on the processor.
    """

    reason: str
    _: dataclasses.KW_ONLY
    when: Callable[..., object] | None = None
    """Given the arguments, with their tensors as they were laid out, whether the fault may show."""
    match: str | None = None
    """A pattern to be found in the text of the failure."""
    tests: Collection[str] = ()
    """The names of ``OpSuite``'s tests, such as ``test_out``."""
    dtypes: Collection[torch.dtype] = ()
    derivative: int = 0
    """The lowest derivative that has the fault. Those above it inherit it."""
    device_types: Collection[str] = ()

    def __post_init__(self) -> None:
        if not (self.when or self.match or self.tests or self.dtypes):
            raise UsageError(
                f"The defect {self.reason!r} would excuse every failure. "
                "Narrow it with when=, match=, tests= or dtypes=."
            )
        if isinstance(self.tests, str) or isinstance(self.device_types, str):
            raise UsageError(f"The defect {self.reason!r} takes lists as tests and device_types.")

    def concerns(self, test: str, device: str, dtype: torch.dtype | None) -> bool:
        """Say whether the fault may show in this test at all."""
        return (
            (not self.tests or test in self.tests)
            and (not self.dtypes or dtype in self.dtypes)
            and (not self.device_types or type_of(device) in self.device_types)
        )

    def explains(self, text: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Say whether a failure with this text, on these arguments, is this fault."""
        if self.match and not re.search(self.match, text):
            return False
        try:
            return self.when is None or bool(self.when(*args, **kwargs))
        except (IndexError, RuntimeError):  # As on a lower rank.
            return False
