"""Rules that skip or decorate some of an operator's tests."""

import dataclasses
import difflib
import re
import unittest
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from devtest.core.marks import Decorate, Decorator, Mark, MarkContext, decorator_factory
from devtest.devices.registry import canonical_name, device_types, type_of
from devtest.errors import UsageError, UsageWarning, suggestion

T = TypeVar("T")

_MISSPELT = 0.85  # How alike two names must be, by difflib's ratio, to suspect a slip.


class DecorateInfo:
    """Decorators for the tests of an operator that meet every condition given.

    ``cls_name`` and ``test_name`` are the names in the source. ``active_if`` is a truth value, or
    a function of the test's arguments as a dict.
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
        self.dtypes = None if dtypes is None else _checked_dtypes(dtypes, source)

    def __call__(self, test: T) -> T:
        """Act as a decorator, which is how torch's own databases see a rule that is not theirs."""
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
        return bool(
            self.cls_name in (None, cls_name)
            and self.test_name in (None, test_name)
            and self.device_type in (None, device_type)
            and (self.dtypes is None or dtype in self.dtypes)
            and (self.active_if(param_kwargs) if callable(self.active_if) else self.active_if)
        )


class SkipInfo(DecorateInfo):
    """A ``DecorateInfo`` that skips, or with ``expected_failure=True`` expects a failure."""

    def __init__(
        self,
        cls_name: str | None = None,
        test_name: str | None = None,
        *,
        expected_failure: bool = False,
        **conditions: Any,
    ) -> None:
        super().__init__(_verdict(expected_failure), cls_name, test_name, **conditions)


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
    """Make an entry of ``@skipOps`` that skips an operator."""
    return SkipSpec(op_name, variant_name, device_type, dtypes and tuple(dtypes), False)


def xfail(op_name: str, variant_name: str = "", **conditions: Any) -> SkipSpec:
    """Like ``skip``, for an operator that is expected to fail."""
    return skip(op_name, variant_name, **conditions)._replace(expected_failure=True)


@decorator_factory
def skipOps(*args: Any) -> Mark:
    """Apply ``skip`` and ``xfail`` entries to a test under ``@ops``: ``@skipOps({skip("topk")})``.

    The class's and the test's names may come before the entries, as older versions of torch asked.
    """
    if not args or isinstance(args[-1], str) or not isinstance(args[-1], Iterable):
        raise UsageError("it has no entries.\nPass a set of skip(...) and xfail(...).")
    return SkipOpsMark(args[-1])


class SkipOpsMark(Mark):
    def __init__(self, entries: Iterable[Any]) -> None:
        self.by_op: dict[str, list[DecorateInfo]] = {}
        for entry in entries:
            spec = entry if hasattr(entry, "op_name") else SkipSpec(*entry)
            decorator = getattr(spec, "decorator", None) or _verdict(spec.expected_failure)
            rule = DecorateInfo(decorator, device_type=spec.device_type, dtypes=spec.dtypes)
            name = f"{spec.op_name}.{spec.variant_name}".removesuffix(".")
            self.by_op.setdefault(name, []).append(rule)

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        rules = self.by_op.get(getattr(context.arguments.get("op"), "full_name", ""), ())
        facts = rule_arguments(context)
        return [each for rule in rules if rule.is_active(*facts) for each in rule.decorators]

    def warn_of_slips(self, test: str, op_names: Collection[str]) -> None:
        """One list often serves several tests, so only a near miss is taken for a slip."""
        for name in self.by_op:
            if name not in op_names and _is_near(name, op_names):
                _warn(f"@skipOps on {test} names no operator {name!r}.{suggestion(name, op_names)}")


def rule_arguments(context: MarkContext) -> tuple[str, str, str | None, Any, Mapping[str, Any]]:
    """Return the arguments of ``is_active`` and of ``OpInfo.get_decorators`` for one test."""
    class_name, test_name, device_type, arguments = context
    return class_name, test_name, device_type, arguments.get("dtype"), arguments


def warn_of_misspelled_rules(
    op: Any, class_name: str, test_names: Collection[str], other_classes: Collection[str]
) -> None:
    """Warn of each rule of ``op`` that seems meant for this class, and fits none of its tests.

    It is no error, since an operator's rules also serve files that this process never sees.
    """
    for rule in op.decorators:
        cls, test = getattr(rule, "cls_name", None), getattr(rule, "test_name", None)
        if test is None or test in test_names:
            if cls and cls not in (class_name, *other_classes) and _is_near(cls, [class_name]):
                _warn(f"A rule of {op.full_name} names {cls!r}.{suggestion(cls, [class_name])}")
        elif cls == class_name or (cls is None and _is_near(test, test_names)):
            _warn(
                f"A rule of {op.full_name} names {test!r}, which is not a test of {class_name}."
                + suggestion(test, test_names)
            )


def _is_near(name: Any, known: Collection[str]) -> bool:
    """A generated name, which is the source's with a device added, is a slip too."""
    devices = "|".join(device_types())
    if any(re.fullmatch(rf"{re.escape(k)}(_.*)?_?(?i:{devices})(_.*)?", name) for k in known):
        return True
    return bool(difflib.get_close_matches(name, list(known), n=1, cutoff=_MISSPELT))


def _warn(message: str) -> None:
    warnings.warn(message, UsageWarning, stacklevel=5)  # The line that instantiates.


def _verdict(expected_failure: bool) -> Decorator:
    return unittest.expectedFailure if expected_failure else unittest.skip("Skipped!")


def _checked_dtypes(dtypes: Any, source: str) -> tuple[torch.dtype, ...]:
    listed = tuple(dtypes) if isinstance(dtypes, Iterable) else (dtypes,)
    if not all(isinstance(dtype, torch.dtype) for dtype in listed):
        raise UsageError(f"{source} has dtypes={dtypes!r}. List the likes of torch.float32.")
    return listed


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
