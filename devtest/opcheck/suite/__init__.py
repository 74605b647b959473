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
from devtest.core.generation.variants import GeneratedClass
from devtest.core.marks import Function, Misuse, copy_function, marks_of
from devtest.core.skipping import slowTest
from devtest.core.testcase import TestCase
from devtest.errors import UsageError
from devtest.numerics.error_models import relative_tolerance
from devtest.opcheck.inputs.derived import Variation
from devtest.opcheck.suite import consistency, declarations, forward_mode
from devtest.opcheck.suite.context import OpTestContext
from devtest.opcheck.suite.searches import SuiteSearch
from devtest.opinfo import families
from devtest.opinfo.families import BinaryUfuncInfo, UnaryUfuncInfo
from devtest.opinfo.info import OpInfo
from devtest.opinfo.ops_decorator import OpDTypes, OpsAxis, ops, preferred_dtype
from devtest.opinfo.torch_adapter import InheritedTorchDecorators, as_opinfo

__unittest = __tracebackhide__ = True

_Dtype = torch.dtype | None
_NO_OPERATORS = Misuse("has no operators to check.\nSet `op_list` to a list of OpInfos.")

# Which tests apply to an operator. Each rule takes the operator, a device type and a dtype, which
# is None for a test that has none.


def _has_checkable_result(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    is_unique = not (op.has_nondeterministic_output or (op.is_random and op.ref is None))
    return is_unique or op.verify is not None


def _has_reference_inputs(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    return op.reference_inputs_func is not None and _has_checkable_result(op, device, dtype)


def _takes_tensors(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    return not op.is_factory_function and _has_checkable_result(op, device, dtype)


def _takes_arguments(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    # The default samples of an elementwise operator hold nothing but its operands.
    generator = getattr(op.sample_inputs_func, "__wrapped__", None)
    if isinstance(op, UnaryUfuncInfo) and generator is families.sample_inputs_elementwise_unary:
        return False
    if isinstance(op, BinaryUfuncInfo) and generator is families.sample_inputs_elementwise_binary:
        has_keywords = op.sample_kwargs is not BinaryUfuncInfo.sample_kwargs
        return has_keywords or bool(dtype and dtype.is_floating_point)  # Its dtypes can be mixed.
    return _has_checkable_result(op, device, dtype)


def _has_derivative(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    dtypes = op.supported_backward_dtypes(device)
    if op.is_random:  # Each dtype draws other numbers, so none can be compared with a wider one.
        dtypes &= {torch.float64}
    return dtype in dtypes and not op.has_nondeterministic_output


def _has_second_derivative(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    return bool(op.supports_gradgrad) and _has_derivative(op, device, dtype)


def _has_forward_derivative(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    if op.supports_autograd:
        return op.supports_forward_ad and _has_derivative(op, device, dtype)
    return op.supports_forward_ad and bool(dtype and (dtype.is_floating_point or dtype.is_complex))


def _has_verified_dtypes(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    return op.has_verified_dtypes(device)


def _has_error_inputs(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    if isinstance(op, BinaryUfuncInfo) and op.supports_two_python_scalars:
        # BinaryUfuncInfo wraps the declared function, or None, in a partial that adds errors for
        # Python numbers. This operator gets none of those, so look at what was declared.
        return any(getattr(op.error_inputs_func, "args", [True]))
    return op.error_inputs_func is not None


def _has_variants(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    return any(consistency.out_of_place_forms(op)) and not op.has_nondeterministic_output


def _has_inplace_form(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    is_integral = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    if op.promotes_int_to_float and is_integral:
        return False
    return any(consistency.inplace_forms(op)) and not op.has_nondeterministic_output


def _takes_out(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    return op.supports_out and not op.has_nondeterministic_output


def _is_traceable(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    return op.supports_tracing and not op.has_nondeterministic_output


def _matches_when_compiled(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    return not op.skip_correctness_check_compile_vs_eager and _is_traceable(op, device, dtype)


def _suits_inductor(op: OpInfo, device: str, dtype: _Dtype) -> bool:
    # Inductor is slow, so only one dtype is checked. It also has its own random generator.
    is_preferred = dtype is preferred_dtype(op, device)
    return is_preferred and not op.is_random and _matches_when_compiled(op, device, dtype)


# The suite


@dataclasses.dataclass(frozen=True)
class _SuiteTest:
    """A test of ``OpSuite`` before ``@ops`` is applied.

    It is not callable on the class, so no runner collects it. An override can still call it through
    ``super()``.
    """

    function: Function
    applies: Callable[..., bool]

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else types.MethodType(self.function, instance)


def _test_if(applies: Callable[..., bool]) -> Function:
    """Declare a test that is generated for the operators and dtypes for which ``applies`` holds."""

    def decorate(check: Function) -> _SuiteTest:
        @functools.wraps(check)
        def test(self: "OpSuite", /, *args: Any, **kwargs: Any) -> None:
            given = dict(zip([*parameter_names(check)][1:], args, strict=False)) | kwargs
            op = given["op"] = as_opinfo(given["op"])
            context = OpTestContext(self, check.__name__, op, given["device"], given.get("dtype"))
            self._context = context
            try:
                with warnings.catch_warnings(action="ignore"):
                    check(self, **given)
            except SkipTest:
                context.finish()
                raise
            context.finish()

        return _SuiteTest(test, applies)

    return decorate


class OpSuite(TestCase):
    """A base class that generates one test for each check, operator, dtype and device.

    Set ``op_list`` in a subclass, and pass the subclass to ``instantiate_device_type_tests``. To
    remove a test, set its name to None. A test that you add or override is also generated for each
    operator, if it takes ``op`` and has no ``@ops`` of its own.

    A check that does not apply to an operator generates no test. One that applies but has nothing
    to compare is skipped, with the reason. The tests are:

    - The parts of ``check_op``'s search: ``test_samples``, ``test_reference_inputs``,
      ``test_sizes``, ``test_layouts``, ``test_values``, ``test_arguments``, ``test_combinations``,
      ``test_first_derivative`` and ``test_second_derivative``.
    - What the ``OpInfo`` declares: ``test_forward_derivative``, ``test_dtypes`` and
      ``test_errors``.
    - Other ways to call the operator: ``test_variants``, ``test_inplace``, ``test_out``,
      ``test_compile``, ``test_inductor`` and ``test_export``.

    Attributes:
        op_list: The ``OpInfo`` of each operator to check. Those of torch's ``op_db`` work too.
        depth: How far to search among derived inputs, as in ``check_op``. The default is 1.
        slack: A factor on the rounding error that the search allows, as in ``check_op``.

    Example:
        >>> import unittest
        >>> import numpy as np
        >>> import torch
        >>> from devtest import OpSuite, UnaryUfuncInfo, instantiate_device_type_tests
        >>> class TestMyOps(OpSuite):
        ...     op_list = [UnaryUfuncInfo("tanh", ref=np.tanh, dtypes=[torch.float32])]
        ...     test_export = None
        >>> instantiate_device_type_tests(TestMyOps, globals(), only_for="cpu")
        >>> result = unittest.TestResult()
        >>> _ = TestMyOpsCPU("test_samples_tanh_cpu_float32").run(result)
        >>> result.testsRun, result.wasSuccessful()
        (1, True)
    """

    op_list: ClassVar[Iterable[OpInfo]] = ()
    depth: ClassVar[int] = 1
    slack: ClassVar[float] = 1.0

    _as_written: ClassVar[dict[str, Any]]
    _context: OpTestContext

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(cls, GeneratedClass):
            return
        if isinstance(cls.op_list, Iterator):  # A subclass will need it again.
            cls.op_list = tuple(cls.op_list)
        cls._as_written = dict(vars(cls))
        for name, test in _written_tests(cls).items():
            setattr(cls, name, _with_operators(name, test, cls.op_list))

    @_test_if(_has_checkable_result)
    def test_samples(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._search().check_given(op.sample_inputs)

    @_test_if(_has_reference_inputs)
    def test_reference_inputs(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._search().check_given(op.reference_inputs)

    @_test_if(_takes_tensors)
    def test_sizes(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._search().check_derived(Variation.SIZES)

    @_test_if(_takes_tensors)
    def test_layouts(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._search().check_derived(Variation.LAYOUTS)

    @_test_if(_takes_tensors)
    def test_values(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._search().check_derived(Variation.VALUES)

    @_test_if(_takes_arguments)
    def test_arguments(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._search().check_derived(Variation.ARGUMENTS)

    @_test_if(_takes_tensors)
    def test_combinations(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._search().check_derived(Variation.COMBINATIONS)

    @_test_if(_has_derivative)
    def test_first_derivative(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._search().check_derivative(1)

    @_test_if(_has_second_derivative)
    def test_second_derivative(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        self._search().check_derivative(2)

    @_test_if(_has_forward_derivative)
    def test_forward_derivative(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        forward_mode.check_forward_mode(self._context, self.slack)

    @_test_if(_has_verified_dtypes)
    def test_dtypes(self, device: str, op: OpInfo) -> None:
        declarations.check_dtypes(self._context)

    @_test_if(_has_error_inputs)
    def test_errors(self, device: str, op: OpInfo) -> None:
        declarations.check_errors(self._context)

    @_test_if(_has_variants)
    def test_variants(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_variants(self._context)

    @_test_if(_has_inplace_form)
    def test_inplace(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_inplace(self._context)

    @_test_if(_takes_out)
    def test_out(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_out(self._context)

    @_test_if(_matches_when_compiled)
    def test_compile(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_compiled(self._context, "aot_eager")

    @_test_if(_suits_inductor)
    @slowTest
    def test_inductor(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_compiled(self._context, "inductor")

    @_test_if(_is_traceable)
    def test_export(self, device: str, dtype: torch.dtype, op: OpInfo) -> None:
        consistency.check_exported(self._context)

    def _search(self) -> SuiteSearch:
        if not (isinstance(self.depth, int) and self.depth >= 0 and self.slack > 0):
            raise UsageError(
                "An OpSuite needs `depth` to be an int of at least 0, and `slack` to be positive. "
                f"They are {self.depth!r} and {self.slack!r}."
            )
        rtol = relative_tolerance(self._context.dtype, 1)
        slack = max(self.slack, self._context.minimum_tolerance / rtol if rtol else 0)
        return SuiteSearch(self._context, self.depth, slack)


def _written_tests(cls: type) -> dict[str, Any]:
    """Return a class's own and inherited tests as they were before ``@ops`` was applied."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).get("_as_written", vars(base)).items()
        if name.startswith("test")
    }


def _with_operators(name: str, test: Any, op_list: Iterable[OpInfo]) -> Any:
    """Return a copy of a test under ``@ops``, or the test itself if it needs no operators."""
    function = test.function if isinstance(test, _SuiteTest) else test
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
