"""Skips, expected failures and known bugs for some of an operator's tests.

``DecorateInfo`` and ``SkipInfo`` are declared on an ``OpInfo``, and ``@skipOps`` on a test. They
act on whole tests. A ``Defect`` is declared on an ``OpInfo``, and covers only matching failures.
"""

import dataclasses
import difflib
import re
import unittest
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from devtest._base.settings import SIM
from devtest.core.marks import Decorate, Decorator, Mark, MarkContext, decorator_factory
from devtest.devices.registry import canonical_name, device_types, type_named, type_of
from devtest.errors import UsageError, UsageWarning, suggestion
from devtest.sim.activation import SimulatedDevice
from devtest.tensors.dtype_sets import checked_dtypes

T = TypeVar("T")

_TYPO_SIMILARITY = 0.85  # How alike two names must be, by difflib's ratio, to suspect a typo.


class DecorateInfo:
    """A rule that decorates those tests of an operator that meet every condition given.

    Put it in the ``decorators`` or ``skips`` of an ``OpInfo``.

    Args:
        decorators: One decorator or several, such as ``unittest.expectedFailure``.
        cls_name: The name of the test class in the source, without a device suffix.
        test_name: The name of the test in the source.
        device_type: A device type, such as ``"cuda"``.
        dtypes: The dtypes of the tests.
        active_if: A truth value, or a function that takes the test's arguments as a dict.
    """

    def __init__(
        self,
        decorators: Decorator | Iterable[Decorator],
        cls_name: str | None = None,
        test_name: str | None = None,
        *,
        device_type: str | None = None,
        dtypes: Iterable[torch.dtype] | None = None,
        active_if: object | Callable[[Mapping[str, Any]], object] = True,
    ) -> None:
        self.decorators = list(decorators) if isinstance(decorators, Iterable) else [decorators]
        self.cls_name, self.test_name, self.active_if = cls_name, test_name, active_if
        source = f"The rule for {cls_name or '*'}.{test_name or '*'}"
        self.device_type = device_type and canonical_name(device_type, source)
        if isinstance(dtypes, torch.dtype):
            dtypes = [dtypes]
        self.dtypes = None if dtypes is None else tuple(checked_dtypes(dtypes, source))

    def __call__(self, test: T) -> T:
        """Decorate a test. This is needed because torch's ``OpInfo`` calls rules of other types."""
        for decorator in self.decorators:
            Decorate(decorator, lambda context: self.is_active(*rule_arguments(context)))(test)
        return test

    def is_active(
        self,
        cls_name: str,
        test_name: str,
        device_type: str | None,
        dtype: torch.dtype | None,
        param_kwargs: Mapping[str, Any],
    ) -> bool:
        """Return whether the rule applies to a test.

        Args:
            cls_name: The name of the test's class in the source.
            test_name: The name of the test in the source.
            device_type: The test's device type.
            dtype: The test's dtype, if it has one.
            param_kwargs: The test's arguments by name.
        """
        return bool(
            self.cls_name in (None, cls_name)
            and self.test_name in (None, test_name)
            and self.device_type in (None, device_type)
            and (self.dtypes is None or dtype in self.dtypes)
            and (self.active_if(param_kwargs) if callable(self.active_if) else self.active_if)
        )


class SkipInfo(DecorateInfo):
    """A ``DecorateInfo`` that skips the matching tests, or expects them to fail.

    Args:
        cls_name: The name of the test class in the source, without a device suffix.
        test_name: The name of the test in the source.
        expected_failure: Run the tests and expect them to fail, instead of skipping them.
        **conditions: ``device_type``, ``dtypes`` and ``active_if``, as in ``DecorateInfo``.
    """

    def __init__(
        self,
        cls_name: str | None = None,
        test_name: str | None = None,
        *,
        expected_failure: bool = False,
        **conditions: Any,
    ) -> None:
        super().__init__(_skip_or_xfail(expected_failure), cls_name, test_name, **conditions)


class SkipSpec(NamedTuple):
    """One entry of ``@skipOps``."""

    op_name: str
    variant_name: str
    device_type: str | None
    dtypes: Iterable[torch.dtype] | None
    expected_failure: bool


def skip(
    op_name: str,
    variant_name: str = "",
    *,
    device_type: str | None = None,
    dtypes: Collection[torch.dtype] | None = None,
) -> SkipSpec:
    """Return an entry for ``@skipOps`` that skips an operator.

    Args:
        op_name: The operator's ``name``.
        variant_name: Its ``variant_test_name``.
        device_type: Skip it only on this device type.
        dtypes: Skip it only in these dtypes.
    """
    return SkipSpec(op_name, variant_name, device_type, dtypes and tuple(dtypes), False)


def xfail(op_name: str, variant_name: str = "", **conditions: Any) -> SkipSpec:
    """Return an entry for ``@skipOps`` that expects an operator's test to fail.

    Args:
        op_name: The operator's ``name``.
        variant_name: Its ``variant_test_name``.
        **conditions: ``device_type`` and ``dtypes``, as in ``skip``.
    """
    return skip(op_name, variant_name, **conditions)._replace(expected_failure=True)


@decorator_factory
def skipOps(*args: Any) -> Mark:
    """Skip some operators in an ``@ops`` test, or expect them to fail.

    For example: ``@skipOps({skip("topk"), xfail("sort", device_type="cuda")})``.

    Args:
        *args: The last one is a collection of ``skip`` and ``xfail`` entries. Any others are
            ignored: older versions of torch took the names of the class and the test first.
    """
    if not args or isinstance(args[-1], str) or not isinstance(args[-1], Iterable):
        raise UsageError("it has no entries.\nPass a set of skip(...) and xfail(...).")
    return SkipOpsMark(args[-1])


class SkipOpsMark(Mark):
    """The entries of one ``@skipOps``, as rules by the operator's full name."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self.by_op: dict[str, list[DecorateInfo]] = {}
        for entry in entries:
            spec = entry if hasattr(entry, "op_name") else SkipSpec(*entry)
            decorator = getattr(spec, "decorator", None) or _skip_or_xfail(spec.expected_failure)
            rule = DecorateInfo(decorator, device_type=spec.device_type, dtypes=spec.dtypes)
            name = f"{spec.op_name}.{spec.variant_name}".removesuffix(".")
            self.by_op.setdefault(name, []).append(rule)

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        rules = self.by_op.get(getattr(context.arguments.get("op"), "full_name", ""), ())
        test = rule_arguments(context)
        return [each for rule in rules if rule.is_active(*test) for each in rule.decorators]

    def warn_of_typos(self, test: str, op_names: Collection[str]) -> None:
        """Warn of unknown names that look like typos. Others may be meant for another test."""
        for name in self.by_op:
            if name not in op_names and _is_typo(name, op_names):
                _warn(f"@skipOps on {test} names no operator {name!r}.{suggestion(name, op_names)}")


def rule_arguments(context: MarkContext) -> tuple[str, str, str | None, Any, Mapping[str, Any]]:
    """Return the arguments of ``is_active`` and of ``OpInfo.get_decorators`` for one test."""
    class_name, test_name, device_type, arguments, _ = context
    return class_name, test_name, device_type, arguments.get("dtype"), arguments


def active_decorators(declared: Iterable[Any], *arguments: Any) -> list[Any]:
    """Return the plain decorators, and those of each rule that is active for ``arguments``."""
    found = []
    for entry in declared:
        if not hasattr(entry, "is_active"):
            found.append(entry)
        elif entry.is_active(*arguments):
            found += entry.decorators
    return found


def warn_of_misspelled_rules(
    op: Any, class_name: str, test_names: Collection[str], other_classes: Collection[str]
) -> None:
    """Warn of each rule of ``op`` that seems meant for this class but matches none of its tests.

    This is not an error, since an operator's rules also serve files that this process never loads.
    """
    for rule in op.decorators:
        cls, test = getattr(rule, "cls_name", None), getattr(rule, "test_name", None)
        if test is None or test in test_names:
            if cls and cls not in (class_name, *other_classes) and _is_typo(cls, [class_name]):
                _warn(f"A rule of {op.full_name} names {cls!r}.{suggestion(cls, [class_name])}")
        elif cls == class_name or (cls is None and _is_typo(test, test_names)):
            _warn(
                f"A rule of {op.full_name} names {test!r}, which is not a test of {class_name}."
                + suggestion(test, test_names)
            )


def _is_typo(name: Any, known: Collection[str]) -> bool:
    """Return whether ``name`` is close to a known name, or is one with a device suffix added."""
    devices = "|".join(device_types())
    if any(re.fullmatch(rf"{re.escape(k)}(_.*)?_?(?i:{devices})(_.*)?", name) for k in known):
        return True
    return bool(difflib.get_close_matches(name, list(known), n=1, cutoff=_TYPO_SIMILARITY))


def _warn(message: str) -> None:
    warnings.warn(message, UsageWarning, stacklevel=5)  # Points at the instantiating call.


def _skip_or_xfail(expected_failure: bool) -> Decorator:
    return unittest.expectedFailure if expected_failure else unittest.skip("Skipped!")


@dataclasses.dataclass(frozen=True, eq=False)
class Defect:
    """A known bug of an operator, which covers only the failures that meet every condition given.

    ``OpSuite`` still runs every input. A test whose failures are all covered is an expected
    failure, and any other failure fails the test. A test in which the bug does not show passes,
    since that can depend on the seed and on the processor.

    Args:
        reason: What the bug is. It is shown with the expected failure.
        when: Called with the failing arguments, in their memory layouts. Returns whether the bug
            can show on them.
        match: A pattern that must be found in the text of the failure.
        tests: The names of the ``OpSuite`` tests in which it shows, such as ``"test_out"``.
        dtypes: The dtypes in which it shows.
        derivative: The lowest order of derivative that is wrong. Higher orders are covered too.
        device_types: The device types on which it shows. ``"sim"`` covers simulated CUDA too.

    Raises:
        UsageError: If none of ``when``, ``match``, ``tests`` and ``dtypes`` is given.
    """

    reason: str
    _: dataclasses.KW_ONLY
    when: Callable[..., object] | None = None
    match: str | None = None
    tests: Collection[str] = ()
    dtypes: Collection[torch.dtype] = ()
    derivative: int = 0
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
        """Return whether the bug can show in a test.

        Args:
            test: The name of the ``OpSuite`` test.
            device: The test's device.
            dtype: The test's dtype, if it has one.
        """
        names = {type_of(device)}
        if isinstance(type_named(type_of(device)), SimulatedDevice):
            names.add(SIM)
        return (
            (not self.tests or test in self.tests)
            and (not self.dtypes or dtype in self.dtypes)
            and (not self.device_types or not names.isdisjoint(self.device_types))
        )

    def explains(self, text: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Return whether a failure is this bug.

        Args:
            text: The text of the failure.
            args: The positional arguments of the failing call.
            kwargs: Its keyword arguments.
        """
        if self.match and not re.search(self.match, text):
            return False
        try:
            return self.when is None or bool(self.when(*args, **kwargs))
        except (IndexError, RuntimeError):  # For example, `when` indexed a missing dim.
            return False
