from .case.base import TestCase as TestCase
from .case.overrides import (
    precisionOverride as precisionOverride,
    tol as tol,
    toleranceOverride as toleranceOverride,
)
from .case.seeding import set_rng_seed as set_rng_seed
from .checks.gradients import (
    GRADCHECK_NONDET_TOL as GRADCHECK_NONDET_TOL,
    gradcheck as gradcheck,
    gradgradcheck as gradgradcheck,
)
from .compare.close import assert_close as assert_close
from .devices.device_type import DeviceType as DeviceType
from .devices.registry import register_device_type as register_device_type
from .devices.selection import get_all_device_types as get_all_device_types
from .errors import (
    DeviceFault as DeviceFault,
    UnusedRuleWarning as UnusedRuleWarning,
    UsageError as UsageError,
)
from .execution.main import run_tests as run_tests
from .generate.conditions import (
    NATIVE_DEVICES as NATIVE_DEVICES,
    expectedFailure as expectedFailure,
    expectedFailureCPU as expectedFailureCPU,
    expectedFailureCUDA as expectedFailureCUDA,
    expectedFailureHPU as expectedFailureHPU,
    expectedFailureLazy as expectedFailureLazy,
    expectedFailureMeta as expectedFailureMeta,
    expectedFailureMPS as expectedFailureMPS,
    expectedFailurePRIVATEUSE1 as expectedFailurePRIVATEUSE1,
    expectedFailureXLA as expectedFailureXLA,
    expectedFailureXPU as expectedFailureXPU,
    onlyAccelerator as onlyAccelerator,
    onlyCPU as onlyCPU,
    onlyCUDA as onlyCUDA,
    onlyCUDAAndPRIVATEUSE1 as onlyCUDAAndPRIVATEUSE1,
    onlyHPU as onlyHPU,
    onlyLazy as onlyLazy,
    onlyMeta as onlyMeta,
    onlyMPS as onlyMPS,
    onlyNativeDeviceTypes as onlyNativeDeviceTypes,
    onlyNativeDeviceTypesAnd as onlyNativeDeviceTypesAnd,
    onlyOn as onlyOn,
    onlyOnCPUAndCUDA as onlyOnCPUAndCUDA,
    onlyPRIVATEUSE1 as onlyPRIVATEUSE1,
    onlyXLA as onlyXLA,
    onlyXPU as onlyXPU,
    skipCPU as skipCPU,
    skipCPUIf as skipCPUIf,
    skipCUDA as skipCUDA,
    skipCUDAIf as skipCUDAIf,
    skipGPUIf as skipGPUIf,
    skipHPU as skipHPU,
    skipHPUIf as skipHPUIf,
    skipIf as skipIf,
    skipIfMPS as skipIfMPS,
    skipLazy as skipLazy,
    skipLazyIf as skipLazyIf,
    skipMeta as skipMeta,
    skipMetaIf as skipMetaIf,
    skipMPS as skipMPS,
    skipMPSIf as skipMPSIf,
    skipPRIVATEUSE1 as skipPRIVATEUSE1,
    skipPRIVATEUSE1If as skipPRIVATEUSE1If,
    skipXLA as skipXLA,
    skipXLAIf as skipXLAIf,
    skipXPU as skipXPU,
    skipXPUIf as skipXPUIf,
)
from .generate.device_case import DeviceTypeTestBase as DeviceTypeTestBase
from .generate.dtype_axis import (
    dtypes as dtypes,
    dtypesIfCPU as dtypesIfCPU,
    dtypesIfCUDA as dtypesIfCUDA,
    dtypesIfHPU as dtypesIfHPU,
    dtypesIfLazy as dtypesIfLazy,
    dtypesIfMeta as dtypesIfMeta,
    dtypesIfMPS as dtypesIfMPS,
    dtypesIfPRIVATEUSE1 as dtypesIfPRIVATEUSE1,
    dtypesIfXLA as dtypesIfXLA,
    dtypesIfXPU as dtypesIfXPU,
)
from .generate.instantiate import (
    get_device_type_test_bases as get_device_type_test_bases,
    instantiate_device_type_tests as instantiate_device_type_tests,
    instantiate_parametrized_tests as instantiate_parametrized_tests,
)
from .generate.parameters import (
    decorateIf as decorateIf,
    parametrize as parametrize,
    reparametrize as reparametrize,
    subtest as subtest,
)
from .generate.requirements import (
    deviceCountAtLeast as deviceCountAtLeast,
    largeTensorTest as largeTensorTest,
    serialTest as serialTest,
    slowTest as slowTest,
    slowTestIf as slowTestIf,
)
from .opdb import (
    binary_ufuncs as binary_ufuncs,
    op_db as op_db,
    reduction_ops as reduction_ops,
    unary_ufuncs as unary_ufuncs,
)
from .opinfo.axis import OpDTypes as OpDTypes, ops as ops
from .opinfo.elementwise import BinaryUfuncInfo as BinaryUfuncInfo, UnaryUfuncInfo as UnaryUfuncInfo
from .opinfo.info import OpInfo as OpInfo
from .opinfo.inputs import ErrorInput as ErrorInput, SampleInput as SampleInput
from .opinfo.probing import (
    dtypes_dispatch_hint as dtypes_dispatch_hint,
    get_supported_dtypes as get_supported_dtypes,
)
from .opinfo.reduction import ReductionOpInfo as ReductionOpInfo
from .opinfo.rules import (
    DecorateInfo as DecorateInfo,
    SkipInfo as SkipInfo,
    skip as skip,
    skipOps as skipOps,
    xfail as xfail,
)
from .settings import (
    PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY as PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY,
    PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY as PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY,
    SEED as SEED,
)
from .tensors.conversion import (
    bytes_to_scalar as bytes_to_scalar,
    has_corresponding_torch_dtype as has_corresponding_torch_dtype,
    numpy_to_torch_dtype as numpy_to_torch_dtype,
    numpy_to_torch_dtype_dict as numpy_to_torch_dtype_dict,
    torch_to_numpy_dtype_dict as torch_to_numpy_dtype_dict,
)
from .tensors.creation import make_tensor as make_tensor
from .tensors.dtype_sets import (
    all_types as all_types,
    all_types_and as all_types_and,
    all_types_and_complex as all_types_and_complex,
    all_types_and_complex_and as all_types_and_complex_and,
    all_types_and_half as all_types_and_half,
    all_types_complex_float8_and as all_types_complex_float8_and,
    complex_types as complex_types,
    complex_types_and as complex_types_and,
    custom_types as custom_types,
    double_types as double_types,
    dtype_name as dtype_name,
    empty_types as empty_types,
    float8_types as float8_types,
    float8_types_and as float8_types_and,
    float_to_corresponding_complex_type_map as float_to_corresponding_complex_type_map,
    floating_and_complex_types as floating_and_complex_types,
    floating_and_complex_types_and as floating_and_complex_types_and,
    floating_types as floating_types,
    floating_types_and as floating_types_and,
    floating_types_and_half as floating_types_and_half,
    get_all_complex_dtypes as get_all_complex_dtypes,
    get_all_dtypes as get_all_dtypes,
    get_all_fp_dtypes as get_all_fp_dtypes,
    get_all_int_dtypes as get_all_int_dtypes,
    get_all_math_dtypes as get_all_math_dtypes,
    get_all_qint_dtypes as get_all_qint_dtypes,
    integral_types as integral_types,
    integral_types_and as integral_types_and,
)
from .tensors.layouts import noncontiguous_like as noncontiguous_like
from .tensors.trees import (
    clone_input_helper as clone_input_helper,
    is_iterable_of_tensors as is_iterable_of_tensors,
)
