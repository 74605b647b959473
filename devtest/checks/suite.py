"""``OpSuite``: the checks of an operator as ready-made test templates."""

import dataclasses
import types
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch

from devtest.case.base import TestCase
from devtest.case.marks import Function, Misuse, copy_of, marks_of
from devtest.checks import captured, declarations, variants
from devtest.checks.derive.recipe import FAMILIES
from devtest.checks.portions import Portions
from devtest.generate.metaclass import GeneratedClass
from devtest.generate.requirements import slowTest
from devtest.generate.signatures import parameter_names
from devtest.opinfo.axis import OpDTypes, ops
from devtest.opinfo.info import DIFFERENTIABLE, OpInfo

__unittest = __tracebackhide__ = True

_NO_OPERATORS = Misuse("has no operators to check.\nSet `op_list` to a list of OpInfos.")


@dataclasses.dataclass(frozen=True)
class _Template:
    """A test that awaits its operators. No runner collects it, but ``super()`` can call it."""

    function: Function
    options: dict[str, Any]
    """The keywords of ``@ops``."""

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else types.MethodType(self.function, instance)


def _template(**options: Any) -> Function:
    return lambda function: _Template(function, options)


class OpSuite(TestCase):
    """Gives a subclass one test for each check, operator, dtype and device.

    Set ``op_list``, and pass the subclass to ``instantiate_device_type_tests``. To remove a test,
    set its name to None. A test that you add or override gets the operators too, if it takes
    ``op`` and has no ``@ops`` of its own. A test that could judge nothing is a skip that says why.

    Attributes:
        op_list: The ``OpInfo``s to check.
        depth: How far to search among derived inputs, as in ``check_op``.
        slack: A factor on the rounding error that the search allows, as in ``check_op``.
    """

    op_list: ClassVar[Iterable[OpInfo]] = ()
    depth: ClassVar[int] = 1
    slack: ClassVar[float] = 1.0

    _as_written: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(cls, GeneratedClass):
            return
        if isinstance(cls.op_list, Iterator):  # A subclass will need it again.
            cls.op_list = tuple(cls.op_list)
        cls._as_written = dict(vars(cls))
        for name, test in _written_tests(cls).items():
            setattr(cls, name, _with_operators(name, test, cls.op_list))

    @_template()
    def test_samples(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_given(op.sample_inputs(device, dtype))

    @_template()
    def test_reference_inputs(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        if op.reference_inputs_func is None:
            self.skipTest(f"{op.full_name} has no reference inputs apart from its samples")
        self._portions(op, device, dtype).check_given(op.reference_inputs(device, dtype))

    @_template()
    def test_sizes(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derived("sizes")

    @_template()
    def test_layouts(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derived("layouts")

    @_template()
    def test_values(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derived("values")

    @_template()
    def test_arguments(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derived("arguments")

    @_template()
    def test_combinations(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derived(*FAMILIES)

    @_template(allowed_dtypes=DIFFERENTIABLE)
    def test_first_derivative(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derivative(1)

    @_template(allowed_dtypes=DIFFERENTIABLE)
    def test_second_derivative(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._portions(op, device, dtype).check_derivative(2)

    @_template(dtypes=OpDTypes.none)
    def test_dtypes(self, device: str, op: OpInfo) -> None:
        declarations.check_dtypes(op, device)

    @_template(dtypes=OpDTypes.none)
    def test_errors(self, device: str, op: OpInfo) -> None:
        declarations.check_errors(self, op, device)

    @_template()
    def test_variants(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        variants.check_other_names(self, op, device, dtype)

    @_template()
    def test_inplace(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        variants.check_inplace(self, op, device, dtype)

    @_template()
    def test_out(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        variants.check_out(self, op, device, dtype)

    @_template()
    def test_compile(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        captured.check_compiled(self, op, device, dtype, "aot_eager")

    @_template(dtypes=OpDTypes.any_one)
    @slowTest
    def test_inductor(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        captured.check_compiled(self, op, device, dtype, "inductor")

    @_template()
    def test_export(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        captured.check_exported(self, op, device, dtype)

    def _portions(self, op: OpInfo, device: str, dtype: torch.dtype) -> Portions:
        tolerance = max(self.precision, self.rel_tol)
        return Portions(op, device, dtype, self.depth, self.slack, tolerance)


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
    options = getattr(vars(OpSuite).get(name), "options", {})
    if "dtype" not in parameters:
        options = {"dtypes": OpDTypes.none}
    mark = ops(op_list, **options) if op_list else _NO_OPERATORS
    return mark(copy_of(function))
