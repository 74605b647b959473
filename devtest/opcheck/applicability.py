"""Which checks concern an operator, going by what it declares. No other test is generated.

Each rule takes the operator, a device type and a dtype, which is None for a test without one.
"""

import torch

from devtest.opcheck.checks import consistency
from devtest.opinfo.families import (
    BinaryUfuncInfo,
    UnaryUfuncInfo,
    sample_inputs_elementwise_binary,
    sample_inputs_elementwise_unary,
)
from devtest.opinfo.info import OpInfo
from devtest.opinfo.ops_decorator import preferred_dtype

Dtype = torch.dtype | None


def has_a_result(op: OpInfo, device: str, dtype: Dtype) -> bool:
    is_unique = not (op.has_nondeterministic_output or (op.is_random and op.ref is None))
    return is_unique or op.verify is not None


def has_reference_inputs(op: OpInfo, device: str, dtype: Dtype) -> bool:
    return op.reference_inputs_func is not None and has_a_result(op, device, dtype)


def takes_tensors(op: OpInfo, device: str, dtype: Dtype) -> bool:
    return not op.is_factory_function and has_a_result(op, device, dtype)


def takes_arguments(op: OpInfo, device: str, dtype: Dtype) -> bool:
    """The default samples of an elementwise operator hold nothing but its operands."""
    maker = getattr(op.sample_inputs_func, "__wrapped__", None)
    if isinstance(op, UnaryUfuncInfo) and maker is sample_inputs_elementwise_unary:
        return False
    if isinstance(op, BinaryUfuncInfo) and maker is sample_inputs_elementwise_binary:
        has_keywords = op.sample_kwargs is not BinaryUfuncInfo.sample_kwargs
        return has_keywords or bool(dtype and dtype.is_floating_point)  # Floats can be mixed.
    return has_a_result(op, device, dtype)


def has_a_derivative(op: OpInfo, device: str, dtype: Dtype) -> bool:
    dtypes = op.supported_backward_dtypes(device)
    if op.is_random:  # Each dtype draws other numbers, so none can be held to a wider one.
        dtypes &= {torch.float64}
    return dtype in dtypes and not op.has_nondeterministic_output


def has_a_second_derivative(op: OpInfo, device: str, dtype: Dtype) -> bool:
    return bool(op.supports_gradgrad) and has_a_derivative(op, device, dtype)


def declares_its_dtypes(op: OpInfo, device: str, dtype: Dtype) -> bool:
    return op.has_verified_dtypes(device)


def has_errors(op: OpInfo, device: str, dtype: Dtype) -> bool:
    if isinstance(op, BinaryUfuncInfo) and op.supports_two_python_scalars:
        return any(getattr(op.error_inputs_func, "args", [True]))
    return op.error_inputs_func is not None


def is_repeatable(op: OpInfo, device: str, dtype: Dtype) -> bool:
    return not op.has_nondeterministic_output


def has_other_names(op: OpInfo, device: str, dtype: Dtype) -> bool:
    return any(consistency.other_names(op)) and is_repeatable(op, device, dtype)


def works_in_place(op: OpInfo, device: str, dtype: Dtype) -> bool:
    is_whole = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    if op.promotes_int_to_float and is_whole:
        return False
    return any(consistency.inplace_forms(op)) and is_repeatable(op, device, dtype)


def takes_out(op: OpInfo, device: str, dtype: Dtype) -> bool:
    return op.supports_out and is_repeatable(op, device, dtype)


def is_traceable(op: OpInfo, device: str, dtype: Dtype) -> bool:
    return op.supports_tracing and is_repeatable(op, device, dtype)


def compiles_faithfully(op: OpInfo, device: str, dtype: Dtype) -> bool:
    return not op.skip_correctness_check_compile_vs_eager and is_traceable(op, device, dtype)


def suits_inductor(op: OpInfo, device: str, dtype: Dtype) -> bool:
    """It is slow, so one dtype must do. Inductor draws random numbers in a way of its own."""
    is_leading = dtype is preferred_dtype(op, device)
    return is_leading and not op.is_random and compiles_faithfully(op, device, dtype)
