"""``OpSuite``: the checks of an operator as ready-made test templates."""

import dataclasses
import functools
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar
from unittest import SkipTest

import torch

from devtest._base.introspection import parameter_names
from devtest._base.running_test import RunningTest
from devtest.core.generation.variants import GeneratedClass
from devtest.core.marks import Function, Misuse, copy_function, marks_of
from devtest.core.skipping import slowTest
from devtest.core.testcase import TestCase
from devtest.opcheck import applicability as when
from devtest.opcheck.checks import consistency, declarations
from devtest.opcheck.checks.consistency import Agreement
from devtest.opcheck.known_failures import Excuses
from devtest.opcheck.portions import Portions
from devtest.opinfo.info import OpInfo
from devtest.opinfo.ops_decorator import OpDTypes, OpsAxis, ops
from devtest.opinfo.torch_adapter import InheritedTorchDecorators, as_opinfo

__unittest = __tracebackhide__ = True

_NO_OPERATORS = Misuse("has no operators to check.\nSet `op_list` to a list of OpInfos.")


@dataclasses.dataclass(frozen=True)
class _Template:
    """A test that awaits its operators. No runner collects it, but ``super()`` can call it."""

    function: Function
    applies: Callable[..., bool]

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else types.MethodType(self.function, instance)


def _check_if(applies: Callable[..., bool]) -> Function:
    """Make a template of a check, for the operators and dtypes to which it applies."""

    def template(check: Function) -> _Template:
        @functools.wraps(check)
        def test(self: "OpSuite", /, *args: Any, **kwargs: Any) -> None:
            given = dict(zip([*parameter_names(check)][1:], args, strict=False)) | kwargs
            op = given["op"] = as_opinfo(given["op"])
            self._excuses = Excuses(op, check.__name__, given["device"], given.get("dtype"))
            try:
                with warnings.catch_warnings(action="ignore"):
                    check(self, **given)
            except SkipTest:
                self._excuses.conclude()
                raise
            self._excuses.conclude()

        return _Template(test, applies)

    return template


class OpSuite(TestCase):
    """Gives a subclass one test for each check, operator, dtype and device.

    Set ``op_list``, and pass the subclass to ``instantiate_device_type_tests``. To remove a test,
    set its name to None. A test that you add or override gets the operators too, if it takes
    ``op`` and has no ``@ops`` of its own. A test that could judge nothing is a skip that says why.

    Attributes:
        op_list: The operators to check.
        depth: How far to search among derived inputs, as in ``check_op``.
        slack: A factor on the rounding error that the search allows, as in ``check_op``.
    """

    op_list: ClassVar[Iterable[OpInfo]] = ()
    depth: ClassVar[int] = 1
    slack: ClassVar[float] = 1.0

    _as_written: ClassVar[dict[str, Any]]
    _excuses: Excuses

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(cls, GeneratedClass):
            return
        if isinstance(cls.op_list, Iterator):  # A subclass will need it again.
            cls.op_list = tuple(cls.op_list)
        cls._as_written = dict(vars(cls))
        for name, test in _written_tests(cls).items():
            setattr(cls, name, _with_operators(name, test, cls.op_list))

    @_check_if(when.has_a_result)
    def test_samples(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_given(op.sample_inputs(device, dtype))

    @_check_if(when.has_reference_inputs)
    def test_reference_inputs(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_given(op.reference_inputs(device, dtype))

    @_check_if(when.takes_tensors)
    def test_sizes(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derived("sizes")

    @_check_if(when.takes_tensors)
    def test_layouts(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derived("layouts")

    @_check_if(when.takes_tensors)
    def test_values(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derived("values")

    @_check_if(when.takes_arguments)
    def test_arguments(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derived("arguments")

    @_check_if(when.takes_tensors)
    def test_combinations(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derived("combinations")

    @_check_if(when.has_a_derivative)
    def test_first_derivative(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derivative(1)

    @_check_if(when.has_a_second_derivative)
    def test_second_derivative(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derivative(2)

    @_check_if(when.declares_its_dtypes)
    def test_dtypes(self, device: str, op: OpInfo) -> None:
        declarations.check_dtypes(op, device)

    @_check_if(when.has_errors)
    def test_errors(self, device: str, op: OpInfo) -> None:
        declarations.check_errors(self, op, device, self._excuses)

    @_check_if(when.has_other_names)
    def test_variants(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_other_names(self._agreement(op, device, dtype))

    @_check_if(when.works_in_place)
    def test_inplace(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_inplace(self._agreement(op, device, dtype))

    @_check_if(when.takes_out)
    def test_out(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_out(self._agreement(op, device, dtype))

    @_check_if(when.compiles_faithfully)
    def test_compile(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_compiled(self._agreement(op, device, dtype), "aot_eager")

    @_check_if(when.suits_inductor)
    @slowTest
    def test_inductor(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_compiled(self._agreement(op, device, dtype), "inductor")

    @_check_if(when.is_traceable)
    def test_export(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_exported(self._agreement(op, device, dtype))

    def _portions(self, op: OpInfo, device: str, dtype: torch.dtype) -> Portions:
        tolerance = max(self.precision, self.rel_tol)
        # An override replaces what the expectations have put in those two.
        if floor := RunningTest.current.tolerance_floor:
            tolerance = max(tolerance, floor.atol, floor.rtol)
        return Portions(op, device, dtype, self._excuses, self.depth, self.slack, tolerance)

    def _agreement(self, op: OpInfo, device: str, dtype: torch.dtype) -> Agreement:
        return Agreement(self, op, device, dtype, self._excuses)


def _written_tests(cls: type) -> dict[str, Any]:
    """Return the tests that a class would inherit if no operators had been put on its bases."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).get("_as_written", vars(base)).items()
        if name.startswith("test")
    }


def _with_operators(name: str, test: Any, op_list: Iterable[OpInfo]) -> Any:
    """Return a copy of a test under ``@ops``, or the test itself if it needs no operators."""
    function = test.function if isinstance(test, _Template) else test
    if not isinstance(function, types.FunctionType):
        return test
    parameters = parameter_names(function)
    if "op" not in parameters or any(hasattr(mark, "operators") for mark in marks_of(function)):
        return test
    dtypes = OpDTypes.supported if "dtype" in parameters else OpDTypes.none
    mark = ops(op_list, dtypes=dtypes) if op_list else _NO_OPERATORS
    if isinstance(mark, OpsAxis) and (template := vars(OpSuite).get(name)):
        mark = dataclasses.replace(
            mark, applies=lambda op, *at: template.applies(as_opinfo(op), *at)
        )
    return mark(InheritedTorchDecorators()(copy_function(function)))
