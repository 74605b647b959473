"""What ``ModuleInfo`` and ``OptimizerInfo`` share, and the axis that makes tests from them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from devtest._base.running_test import track_samples
from devtest.core import generation
from devtest.core.generation import Axis, NothingToRun, ParamSet, Template
from devtest.core.generation.torch_decorators import translate_decorator
from devtest.core.global_state import set_rng_seed
from devtest.core.marks import Decorator, Mark, MarkContext
from devtest.devices.registry import type_of
from devtest.errors import UsageError
from devtest.opinfo.skips import Defect, active_decorators, rule_arguments
from devtest.tensors.dtype_sets import checked_dtypes


class DatabaseEntry:
    """The base of ``ModuleInfo`` and ``OptimizerInfo``.

    Like an ``OpInfo``, an entry has ``full_name``, ``formatted_name`` and ``sample_inputs``, by
    which ``--op``, ``--sample`` and expectations files select its tests.
    """

    _is_in_database = False

    def __init__(
        self,
        name: str,
        decorators: Iterable[Any] | None,
        skips: Iterable[Any] | None,
        check_dtypes: Iterable[torch.dtype],
        defects: Iterable[Defect],
    ) -> None:
        self.name = self.full_name = name
        self.formatted_name = name.replace(".", "_")
        self.decorators = (*(decorators or ()), *(skips or ()))
        self.check_dtypes = tuple(checked_dtypes(check_dtypes, f"The dtypes of {name}"))
        self.defects = tuple(defects)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def get_decorators(
        self,
        test_class: str,
        test_name: str,
        device: str | None,
        dtype: torch.dtype | None,
        param_kwargs: Mapping[str, Any],
    ) -> list[Decorator]:
        """Return the decorators that apply to a test.

        Args:
            test_class: The name of the test's class in the source.
            test_name: The name of the test in the source.
            device: The test's device type.
            dtype: The test's dtype.
            param_kwargs: The test's arguments by name.
        """
        return active_decorators(
            self.decorators, test_class, test_name, device, dtype, param_kwargs
        )

    def has_verified_dtypes(self, device: str) -> bool:
        """Return whether a missing kernel is a failure on a device, and not a reason to skip.

        Args:
            device: A device or a device type.
        """
        return type_of(device) == "cpu"

    def _track(self, make: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        return track_samples(make, owner=self.name, kind="Sample", seed=set_rng_seed)


@dataclasses.dataclass(frozen=True, eq=False)
class EntryAxis(Axis):
    """Generates tests for each entry of a list, under the entry's own decorators."""

    decorator_name: str
    parameter: str
    """The parameter of the test that gets the entry."""
    entries: Sequence[Any]
    variants: Callable[[Any, str], Iterable[tuple[str, Mapping[str, Any]]]]
    """For an entry and a device type, the label and the other arguments of each test."""

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        device_type = generation.require_device(template, self.decorator_name)
        marks = (_EntryDecorators(self.parameter),)
        param_sets = [
            ParamSet(label, {self.parameter: entry, **arguments}, marks)
            for entry in self.entries
            for label, arguments in self.variants(entry, device_type)
        ]
        if not param_sets:
            raise NothingToRun(f"No entry has a dtype that this test asks for on {device_type}")
        return param_sets


class _EntryDecorators(Mark):
    def __init__(self, parameter: str) -> None:
        self._parameter = parameter

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        found = context.arguments[self._parameter].get_decorators(*rule_arguments(context))
        return map(translate_decorator, found)


def checked_entries(given: object, attribute: str, kind: str) -> tuple[Any, ...]:
    """Return a decorator's list of entries. They are known by an attribute, as torch's work too."""
    entries = tuple(given) if isinstance(given, Iterable) else (None,)
    if not all(hasattr(entry, attribute) for entry in entries):
        raise UsageError(f"it was given something other than {kind}s.\nPass a list of them.")
    if not entries:
        raise UsageError(
            "the list is empty, so nothing would run.\n"
            f"Give at least one {kind}. A generator is empty once it has been used."
        )
    return entries
