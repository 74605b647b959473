"""The public names, grouped by task. The API reference is made from the ``##`` headings."""

# isort: skip_file

## Writing tests
from .core.testcase import TestCase as TestCase
from .core.compile_cases import (
    DynamoTestCase as DynamoTestCase,
    InductorTestCase as InductorTestCase,
)
from .cli.script import run_tests as run_tests
from .core.instantiate import (
    DeviceTypeTestBase as DeviceTypeTestBase,
    get_device_type_test_bases as get_device_type_test_bases,
    instantiate_device_type_tests as instantiate_device_type_tests,
    instantiate_parametrized_tests as instantiate_parametrized_tests,
)
from .core.generation import (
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
from .core.generation.parameters import (
    decorateIf as decorateIf,
    parametrize as parametrize,
    reparametrize as reparametrize,
    subtest as subtest,
)

## Comparing values and gradients
from .compare.close import assert_close as assert_close
from .core.equality import (
    precisionOverride as precisionOverride,
    tol as tol,
    toleranceOverride as toleranceOverride,
)
from .numerics.accuracy import assert_accurate as assert_accurate
from .numerics.gradient_checks import gradcheck as gradcheck, gradgradcheck as gradgradcheck

## Making tensors, and sets of dtypes
from .tensors.creation import (
    bytes_to_scalar as bytes_to_scalar,
    make_tensor as make_tensor,
    noncontiguous_like as noncontiguous_like,
)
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
    has_corresponding_torch_dtype as has_corresponding_torch_dtype,
    integral_types as integral_types,
    integral_types_and as integral_types_and,
    numpy_to_torch_dtype as numpy_to_torch_dtype,
    numpy_to_torch_dtype_dict as numpy_to_torch_dtype_dict,
    torch_to_numpy_dtype_dict as torch_to_numpy_dtype_dict,
)

## Skips and expected failures
from .core.skipping import (
    deviceCountAtLeast as deviceCountAtLeast,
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
    largeTensorTest as largeTensorTest,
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
    serialTest as serialTest,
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
    slowTest as slowTest,
    slowTestIf as slowTestIf,
)

## Checking a kernel
from .opcheck.api import check_op as check_op
from .opcheck.findings import Finding as Finding, OpCheckError as OpCheckError, Report as Report
from .opcheck.properties import assert_near as assert_near
from .opcheck.suite import OpSuite as OpSuite
from .verify.models import load_candidate as load_candidate

## Describing operators
from .opinfo.dtype_support import get_supported_dtypes as get_supported_dtypes
from .opinfo.families import (
    BinaryUfuncInfo as BinaryUfuncInfo,
    ReductionOpInfo as ReductionOpInfo,
    UnaryUfuncInfo as UnaryUfuncInfo,
)
from .opinfo.info import OpInfo as OpInfo
from .opinfo.ops_decorator import OpDTypes as OpDTypes, ops as ops
from .opinfo.sample_input import ErrorInput as ErrorInput, SampleInput as SampleInput
from .opinfo.skips import (
    DecorateInfo as DecorateInfo,
    Defect as Defect,
    SkipInfo as SkipInfo,
    skip as skip,
    skipOps as skipOps,
    xfail as xfail,
)
from .opdb import (
    binary_ufuncs as binary_ufuncs,
    op_db as op_db,
    reduction_ops as reduction_ops,
    unary_ufuncs as unary_ufuncs,
)

## Describing modules and optimizers
from .moduledb import module_db as module_db
from .nninfo.module_info import (
    ErrorModuleInput as ErrorModuleInput,
    FunctionInput as FunctionInput,
    ModuleErrorEnum as ModuleErrorEnum,
    ModuleInfo as ModuleInfo,
    ModuleInput as ModuleInput,
    TrainEvalMode as TrainEvalMode,
    modules as modules,
)
from .nninfo.optimizer_info import (
    ErrorOptimizerInput as ErrorOptimizerInput,
    OptimizerErrorEnum as OptimizerErrorEnum,
    OptimizerInfo as OptimizerInfo,
    OptimizerInput as OptimizerInput,
    _get_device_type as _get_device_type,
    _get_optim_inputs_including_global_cliquey_kwargs as _get_optim_inputs_including_global_cliquey_kwargs,  # noqa: E501
    optims as optims,
)
from .nninfo.tensor_tracker import TensorTracker as TensorTracker
from .optimdb import optim_db as optim_db

## Tests that are written as data
from .declarative.case import Case as Case
from .declarative.cases_decorator import cases as cases
from .declarative.optest import OpTest as OpTest

## Comparing models and runs
from .modeldiff.measurement import (
    argmax_coord as argmax_coord,
    calc_rel_diff as calc_rel_diff,
    compute_smaller_dtype as compute_smaller_dtype,
    try_unify_shape as try_unify_shape,
)
from .modeldiff.models import assert_models_close as assert_models_close, diff_models as diff_models
from .modeldiff.recorder import Recording as Recording, dump as dump, record as record
from .modeldiff.report import ModelDiff as ModelDiff, RunDiff as RunDiff
from .modeldiff.runs import diff_runs as diff_runs

## Devices
from .sim.activation import enable_sim as enable_sim
from .devices.device_type import Accelerator as Accelerator, DeviceType as DeviceType
from .devices.registry import (
    get_all_device_types as get_all_device_types,
    register_device_type as register_device_type,
)

## Multi-process tests
from .distributed.case import (
    DEFAULT_WORLD_SIZE as DEFAULT_WORLD_SIZE,
    DistributedTestBase as DistributedTestBase,
    MultiProcContinuousTest as MultiProcContinuousTest,
    MultiProcessTestCase as MultiProcessTestCase,
    MultiThreadedTestCase as MultiThreadedTestCase,
)
from .distributed.decorators import (
    TEST_SKIPS as TEST_SKIPS,
    nccl_skip_if_lt_x_gpu as nccl_skip_if_lt_x_gpu,
    require_n_gpus_for_nccl_backend as require_n_gpus_for_nccl_backend,
    requires_accelerator_dist_backend as requires_accelerator_dist_backend,
    requires_gloo as requires_gloo,
    requires_mpi as requires_mpi,
    requires_nccl as requires_nccl,
    requires_nccl_version as requires_nccl_version,
    requires_ucc as requires_ucc,
    run_subtests as run_subtests,
    skip_if_lt_x_gpu as skip_if_lt_x_gpu,
    skip_if_no_gpu as skip_if_no_gpu,
    skip_if_rocm_arch_multiprocess as skip_if_rocm_arch_multiprocess,
    skip_if_rocm_multiprocess as skip_if_rocm_multiprocess,
    skip_if_win32 as skip_if_win32,
    with_dist_debug_levels as with_dist_debug_levels,
    with_nccl_blocking_wait as with_nccl_blocking_wait,
    with_temp_dir as with_temp_dir,
)
from .distributed.dtensor import (
    NUM_DEVICES as NUM_DEVICES,
    TEST_GPU_NUM as TEST_GPU_NUM,
    DTensorContinuousTestBase as DTensorContinuousTestBase,
    DTensorOpTestBase as DTensorOpTestBase,
    DTensorTestBase as DTensorTestBase,
    ShardedTensorTestBase as ShardedTensorTestBase,
    skip_unless_torch_gpu as skip_unless_torch_gpu,
    with_comms as with_comms,
)
from .distributed.dtensor_inputs import (
    DTensorConverter as DTensorConverter,
)
from .distributed.dynamo import (
    DynamoDistributedMultiProcTestCase as DynamoDistributedMultiProcTestCase,
    _dynamo_dist_per_rank_init as _dynamo_dist_per_rank_init,
)
from .distributed.fake_group import (
    FakeProcessGroup as FakeProcessGroup,
    FakeStore as FakeStore,
)
from .distributed.fsdp import (
    FSDPTest as FSDPTest,
    FSDPTestContinuous as FSDPTestContinuous,
    FSDPTestMultiThread as FSDPTestMultiThread,
    check_sharded_parity as check_sharded_parity,
    compiled_fsdp_test as compiled_fsdp_test,
    patch_all_gather as patch_all_gather,
    patch_all_reduce as patch_all_reduce,
    patch_foreach_all_gather as patch_foreach_all_gather,
    patch_foreach_reduce as patch_foreach_reduce,
    patch_post_backward as patch_post_backward,
    patch_reduce_scatter as patch_reduce_scatter,
    patch_register_post_backward_hook_backward as patch_register_post_backward_hook_backward,
    patch_reshard as patch_reshard,
    patch_unshard as patch_unshard,
    reduce_scatter_with_assert as reduce_scatter_with_assert,
)
from .distributed.gpus import (
    at_least_x_gpu as at_least_x_gpu,
    get_devtype as get_devtype,
    init_multigpu_helper as init_multigpu_helper,
    sm_is_or_higher_than as sm_is_or_higher_than,
)
from .distributed.local_tensor import (
    LocalDTensorContinuousTestBase as LocalDTensorContinuousTestBase,
    LocalDTensorOpTestBase as LocalDTensorOpTestBase,
    LocalDTensorTestBase as LocalDTensorTestBase,
    create_local_tensor_test_class as create_local_tensor_test_class,
    map_local_for_rank as map_local_for_rank,
    map_local_tensor_for_rank as map_local_tensor_for_rank,
    reduce_local_int as reduce_local_int,
)
from .distributed.models.mlp import (
    MLP as MLP,
    DoubleLinear as DoubleLinear,
    MLPModule as MLPModule,
    MLPStack as MLPStack,
    MLPStacked as MLPStacked,
    RMSNormPython as RMSNormPython,
)
from .distributed.models.transformer import (
    Attention as Attention,
    FeedForward as FeedForward,
    ModelArgs as ModelArgs,
    Transformer as Transformer,
    TransformerBlock as TransformerBlock,
)

## Suites for CI
from .runner.plan import (
    register_amd_ci as register_amd_ci,
    register_cpu_ci as register_cpu_ci,
    register_cuda_ci as register_cuda_ci,
    register_hpu_ci as register_hpu_ci,
    register_mps_ci as register_mps_ci,
    register_npu_ci as register_npu_ci,
    register_xpu_ci as register_xpu_ci,
)

## Errors
from ._base.simulation_errors import (
    NeedsRealGpu as NeedsRealGpu,
    RaceError as RaceError,
    SanitizerError as SanitizerError,
)
from .errors import (
    DeviceFault as DeviceFault,
    OpCheckWarning as OpCheckWarning,
    UsageError as UsageError,
    UsageWarning as UsageWarning,
)

## Names that are kept for users of torch's framework
from ._base.settings import (
    PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY as PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY,
    PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY as PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY,
    SEED as SEED,
)
from .core.global_state import (
    DeterministicGuard as DeterministicGuard,
    disable_gc as disable_gc,
    set_rng_seed as set_rng_seed,
    set_warn_always_context as set_warn_always_context,
)
from .core.leaks import CudaMemoryLeakCheck as CudaMemoryLeakCheck
from .core.skipping import NATIVE_DEVICES as NATIVE_DEVICES
from .tensors.tree import (
    clone_input_helper as clone_input_helper,
    is_iterable_of_tensors as is_iterable_of_tensors,
    get_tensors_from as get_tensors_from,
)
from .torch_names.decorators import (
    ADDRESS_IN_USE as ADDRESS_IN_USE,
    CONNECT_TIMEOUT as CONNECT_TIMEOUT,
    AlwaysWarnTypedStorageRemoval as AlwaysWarnTypedStorageRemoval,
    CudaSyncGuard as CudaSyncGuard,
    coalescedonoff as coalescedonoff,
    disablecuDNN as disablecuDNN,
    disableMkldnn as disableMkldnn,
    dtype2prec_DONTUSE as dtype2prec_DONTUSE,
    freeze_rng_state as freeze_rng_state,
    gcIfJetson as gcIfJetson,
    markDynamoStrictTest as markDynamoStrictTest,
    retry_on_connect_failures as retry_on_connect_failures,
    set_cwd as set_cwd,
    set_default_dtype as set_default_dtype,
    skipCUDAMemoryLeakCheckIf as skipCUDAMemoryLeakCheckIf,
    skipCUDANonDefaultStreamIf as skipCUDANonDefaultStreamIf,
    suppress_warnings as suppress_warnings,
    tf32_enabled as tf32_enabled,
    tf32_off as tf32_off,
    tf32_on as tf32_on,
    tf32_on_and_off as tf32_on_and_off,
    unMarkDynamoStrictTest as unMarkDynamoStrictTest,
    with_tf32_off as with_tf32_off,
    wrapDeterministicFlagAPITest as wrapDeterministicFlagAPITest,
    wrapper_set_seed as wrapper_set_seed,
    reduced_f32_on_and_off as reduced_f32_on_and_off,
    setBlasBackendsToDefaultFinally as setBlasBackendsToDefaultFinally,
    setLinalgBackendsToDefaultFinally as setLinalgBackendsToDefaultFinally,
    swap as swap,
)
from .torch_names.device_flags import (
    CUDA_DEVICE as CUDA_DEVICE,
    TEST_CUSPARSE_GENERIC as TEST_CUSPARSE_GENERIC,
    TEST_HIPSPARSE_GENERIC as TEST_HIPSPARSE_GENERIC,
    IS_SM10X as IS_SM10X,
    IS_SM12X as IS_SM12X,
    IS_THOR as IS_THOR,
    PLATFORM_SUPPORTS_BF16_ATOMICS as PLATFORM_SUPPORTS_BF16_ATOMICS,
    PLATFORM_SUPPORTS_HALF_ATOMICS as PLATFORM_SUPPORTS_HALF_ATOMICS,
    PLATFORM_SUPPORTS_FUSED_SDPA as PLATFORM_SUPPORTS_FUSED_SDPA,
    PLATFORM_SUPPORTS_FP8_GROUPED_GEMM as PLATFORM_SUPPORTS_FP8_GROUPED_GEMM,
    PLATFORM_SUPPORTS_MXFP8_GROUPED_GEMM as PLATFORM_SUPPORTS_MXFP8_GROUPED_GEMM,
    IS_SM89 as IS_SM89,
    IS_SM90 as IS_SM90,
    IS_SM100 as IS_SM100,
    MI200_ARCH as MI200_ARCH,
    MI300_ARCH as MI300_ARCH,
    MI350_ARCH as MI350_ARCH,
    NAVI3_ARCH as NAVI3_ARCH,
    NAVI4_ARCH as NAVI4_ARCH,
    NAVI_ARCH as NAVI_ARCH,
    PLATFORM_SUPPORTS_BF16 as PLATFORM_SUPPORTS_BF16,
    PLATFORM_SUPPORTS_CUDNN_ATTENTION as PLATFORM_SUPPORTS_CUDNN_ATTENTION,
    PLATFORM_SUPPORTS_FLASH_ATTENTION as PLATFORM_SUPPORTS_FLASH_ATTENTION,
    PLATFORM_SUPPORTS_FP8 as PLATFORM_SUPPORTS_FP8,
    PLATFORM_SUPPORTS_FP8_SPARSE as PLATFORM_SUPPORTS_FP8_SPARSE,
    PLATFORM_SUPPORTS_FUSED_ATTENTION as PLATFORM_SUPPORTS_FUSED_ATTENTION,
    PLATFORM_SUPPORTS_MEM_EFF_ATTENTION as PLATFORM_SUPPORTS_MEM_EFF_ATTENTION,
    PLATFORM_SUPPORTS_MX_GEMM as PLATFORM_SUPPORTS_MX_GEMM,
    ROCM_VERSION as ROCM_VERSION,
    TEST_ACL as TEST_ACL,
    TEST_CUDA as TEST_CUDA,
    TEST_CUDNN as TEST_CUDNN,
    TEST_CUDNN_VERSION as TEST_CUDNN_VERSION,
    TEST_HPU as TEST_HPU,
    TEST_MKL as TEST_MKL,
    TEST_MPS as TEST_MPS,
    TEST_MULTIGPU as TEST_MULTIGPU,
    TEST_PRIVATEUSE1 as TEST_PRIVATEUSE1,
    TEST_WITH_ROCM as TEST_WITH_ROCM,
    TEST_XPU as TEST_XPU,
    SM53OrLater as SM53OrLater,
    SM60OrLater as SM60OrLater,
    SM70OrLater as SM70OrLater,
    SM75OrLater as SM75OrLater,
    SM80OrLater as SM80OrLater,
    SM89OrLater as SM89OrLater,
    SM90OrLater as SM90OrLater,
    SM100OrLater as SM100OrLater,
    SM120OrLater as SM120OrLater,
    isRocmArchAnyOf as isRocmArchAnyOf,
    PLATFORM_SUPPORTS_FLASH_ATTENTION_XPU as PLATFORM_SUPPORTS_FLASH_ATTENTION_XPU,
    TEST_ACCELERATOR as TEST_ACCELERATOR,
    TEST_CUDA_CUDSS as TEST_CUDA_CUDSS,
    TEST_CUDA_GRAPH as TEST_CUDA_GRAPH,
    TEST_MULTIACCELERATOR as TEST_MULTIACCELERATOR,
    _get_torch_cuda_version as _get_torch_cuda_version,
    _get_torch_rocm_version as _get_torch_rocm_version,
    custom_device_mod as custom_device_mod,
)
from .torch_names.helpers import (
    BytesIOContext as BytesIOContext,
    TemporaryDirectoryName as TemporaryDirectoryName,
    TemporaryFileName as TemporaryFileName,
    find_free_port as find_free_port,
    first_sample as first_sample,
    is_iterable as is_iterable,
    iter_indices as iter_indices,
    load_tests as load_tests,
    download_file as download_file,
    get_function_arglist as get_function_arglist,
    mock_wrapper as mock_wrapper,
    shell as shell,
)
from .torch_names.host_flags import (
    FILE_SCHEMA as FILE_SCHEMA,
    IS_ARM64 as IS_ARM64,
    IS_CI as IS_CI,
    IS_FBCODE as IS_FBCODE,
    IS_FILESYSTEM_UTF8_ENCODING as IS_FILESYSTEM_UTF8_ENCODING,
    IS_JETSON as IS_JETSON,
    IS_LINUX as IS_LINUX,
    IS_MACOS as IS_MACOS,
    IS_PPC as IS_PPC,
    IS_REMOTE_GPU as IS_REMOTE_GPU,
    IS_S390X as IS_S390X,
    IS_SANDCASTLE as IS_SANDCASTLE,
    IS_WINDOWS as IS_WINDOWS,
    IS_X86 as IS_X86,
    MACOS_VERSION as MACOS_VERSION,
    NO_MULTIPROCESSING_SPAWN as NO_MULTIPROCESSING_SPAWN,
    NOTEST_CPU as NOTEST_CPU,
    PYTORCH_CUDA_MEMCHECK as PYTORCH_CUDA_MEMCHECK,
    TEST_CUDA_MEM_LEAK_CHECK as TEST_CUDA_MEM_LEAK_CHECK,
    TEST_DILL as TEST_DILL,
    TEST_FAIRSEQ as TEST_FAIRSEQ,
    TEST_NUMBA as TEST_NUMBA,
    TEST_NUMPY as TEST_NUMPY,
    TEST_OPT_EINSUM as TEST_OPT_EINSUM,
    TEST_SCIPY as TEST_SCIPY,
    TEST_TRANSFORMERS as TEST_TRANSFORMERS,
    TEST_WITH_AOT_EAGER as TEST_WITH_AOT_EAGER,
    TEST_WITH_ASAN as TEST_WITH_ASAN,
    TEST_WITH_CROSSREF as TEST_WITH_CROSSREF,
    TEST_WITH_DEV_DBG_ASAN as TEST_WITH_DEV_DBG_ASAN,
    TEST_WITH_SLOW as TEST_WITH_SLOW,
    TEST_WITH_TORCHDYNAMO as TEST_WITH_TORCHDYNAMO,
    TEST_WITH_TORCHINDUCTOR as TEST_WITH_TORCHINDUCTOR,
    TEST_WITH_TSAN as TEST_WITH_TSAN,
    TEST_WITH_UBSAN as TEST_WITH_UBSAN,
    TEST_Z3 as TEST_Z3,
    TEST_SKIP_CUDAGRAPH as TEST_SKIP_CUDAGRAPH,
    TEST_WITH_MIOPEN_SUGGEST_NHWC as TEST_WITH_MIOPEN_SUGGEST_NHWC,
)
from .torch_names.skips import (
    NoTest as NoTest,
    requires_cuda as requires_cuda,
    runOnRocm as runOnRocm,
    runOnRocmArch as runOnRocmArch,
    skip_but_pass_in_sandcastle as skip_but_pass_in_sandcastle,
    skip_but_pass_in_sandcastle_if as skip_but_pass_in_sandcastle_if,
    skipCPUIfNoFFT as skipCPUIfNoFFT,
    skipCPUIfNoLapack as skipCPUIfNoLapack,
    skipCPUIfNoMkl as skipCPUIfNoMkl,
    skipCPUIfNoMkldnn as skipCPUIfNoMkldnn,
    skipCPUIfNoMklSparse as skipCPUIfNoMklSparse,
    skipCUDAIfCudnnVersionLessThan as skipCUDAIfCudnnVersionLessThan,
    skipCUDAIfMiopen as skipCUDAIfMiopen,
    skipCUDAIfNoCudnn as skipCUDAIfNoCudnn,
    skipCUDAIfNoCusolver as skipCUDAIfNoCusolver,
    skipCUDAIfNoMagma as skipCUDAIfNoMagma,
    skipCUDAIfNoMagmaAndNoCusolver as skipCUDAIfNoMagmaAndNoCusolver,
    skipCUDAIfNoMiopen as skipCUDAIfNoMiopen,
    skipCUDAIfNotRocm as skipCUDAIfNotRocm,
    skipCUDAIfRocm as skipCUDAIfRocm,
    skipCUDAIfRocmVersionLessThan as skipCUDAIfRocmVersionLessThan,
    skipCUDAIfVersionLessThan as skipCUDAIfVersionLessThan,
    skipIfCrossRef as skipIfCrossRef,
    skipIfHpu as skipIfHpu,
    skipIfNoDill as skipIfNoDill,
    skipIfNoLapack as skipIfNoLapack,
    skipIfNoSciPy as skipIfNoSciPy,
    skipIfNoXPU as skipIfNoXPU,
    skipIfRocm as skipIfRocm,
    skipIfRocmArch as skipIfRocmArch,
    skipIfRocmVersionLessThan as skipIfRocmVersionLessThan,
    skipIfTorchDynamo as skipIfTorchDynamo,
    skipIfTorchInductor as skipIfTorchInductor,
    skipIfWindows as skipIfWindows,
    skipIfXpu as skipIfXpu,
    skipRocmIfTorchInductor as skipRocmIfTorchInductor,
    xfail_inherited_tests as xfail_inherited_tests,
    xfailIf as xfailIf,
    xfailIfLinux as xfailIfLinux,
    xfailIfPy312Plus as xfailIfPy312Plus,
    xfailIfROCm as xfailIfROCm,
    xfailIfDistributedNotSupported as xfailIfDistributedNotSupported,
    xfailIfSM89 as xfailIfSM89,
    xfailIfSM89PreCUDA13 as xfailIfSM89PreCUDA13,
    xfailIfSM90 as xfailIfSM90,
    xfailIfSM12X as xfailIfSM12X,
    xfailIfSM100OrLater as xfailIfSM100OrLater,
    xfailIfSM120OrLater as xfailIfSM120OrLater,
    xfailCUDAIfSM89OrLaterOnWindows as xfailCUDAIfSM89OrLaterOnWindows,
    xfailIfS390X as xfailIfS390X,
    xfailIfTorchDynamo as xfailIfTorchDynamo,
    xfailIfWindows as xfailIfWindows,
    expectedFailureMPSPre14 as expectedFailureMPSPre14,
    skipCUDAIfNoSparseGeneric as skipCUDAIfNoSparseGeneric,
    skipCUDAIfNotMiopenSuggestNHWC as skipCUDAIfNotMiopenSuggestNHWC,
    skipIfNNModuleInlined as skipIfNNModuleInlined,
    skipIfNotMiopenSuggestNHWC as skipIfNotMiopenSuggestNHWC,
)
from .tensors.dtype_sets import (
    _dispatch_dtypes as _dispatch_dtypes,
)
from .torch_names.assertions import (
    _assertGradAndGradgradChecks as _assertGradAndGradgradChecks,
    check_leaked_tensors as check_leaked_tensors,
    compare_equal_outs_and_grads as compare_equal_outs_and_grads,
    do_test_dtypes as do_test_dtypes,
    do_test_empty_full as do_test_empty_full,
    is_coalesced_indices as is_coalesced_indices,
    outs_and_grads as outs_and_grads,
)
from .torch_names.compiler_flags import (
    GPU_TYPE as GPU_TYPE,
    HAS_CPU as HAS_CPU,
    HAS_CUDA_AND_TRITON as HAS_CUDA_AND_TRITON,
    HAS_GPU as HAS_GPU,
    HAS_GPU_AND_TRITON as HAS_GPU_AND_TRITON,
    HAS_MPS as HAS_MPS,
    HAS_MULTIGPU as HAS_MULTIGPU,
    HAS_TRITON as HAS_TRITON,
    HAS_XPU_AND_TRITON as HAS_XPU_AND_TRITON,
    RUN_CPU as RUN_CPU,
    RUN_GPU as RUN_GPU,
    requires_cuda_and_triton as requires_cuda_and_triton,
    requires_gpu as requires_gpu,
    requires_gpu_and_triton as requires_gpu_and_triton,
    requires_triton as requires_triton,
    requires_xpu_and_triton as requires_xpu_and_triton,
)
from .torch_names.compiler_logs import (
    log_settings as log_settings,
    logs_to_string as logs_to_string,
    multiple_logs_to_string as multiple_logs_to_string,
    preserve_log_state as preserve_log_state,
)
from .torch_names.gradients_case import (
    TestGradients as TestGradients,
)
from .torch_names.installation import (
    find_library_location as find_library_location,
    get_cycles_per_ms as get_cycles_per_ms,
    remove_cpp_extensions_build_root as remove_cpp_extensions_build_root,
    remove_device_and_dtype_suffixes as remove_device_and_dtype_suffixes,
)
from .torch_names.logging_tensor import (
    LoggingTensor as LoggingTensor,
    LoggingTensorMode as LoggingTensorMode,
    LoggingTensorReentrant as LoggingTensorReentrant,
    capture_logs as capture_logs,
    capture_logs_with_logging_tensor_mode as capture_logs_with_logging_tensor_mode,
    log_input as log_input,
)
from .torch_names.loss_references import (
    ctcloss_reference as ctcloss_reference,
    loss_reference_fns as loss_reference_fns,
)
from .torch_names.nn_case import (
    NNTestCase as NNTestCase,
    _test_bfloat16_ops as _test_bfloat16_ops,
    _test_module_empty_input as _test_module_empty_input,
    single_batch_reference_fn as single_batch_reference_fn,
)
from .torch_names.sample_data import (
    _create_basic_net as _create_basic_net,
    _create_scaling_case as _create_scaling_case,
    _create_scaling_models_optimizers as _create_scaling_models_optimizers,
    make_fullrank_matrices_with_distinct_singular_values as make_fullrank_matrices_with_distinct_singular_values,  # noqa: E501
    mask_not_all_zeros as mask_not_all_zeros,
)
from .torch_names.two_tensor import (
    TwoTensor as TwoTensor,
    TwoTensorMode as TwoTensorMode,
)
from .numerics.gradient_checks import GRADCHECK_NONDET_TOL as GRADCHECK_NONDET_TOL
from .opinfo.dtype_support import dtypes_dispatch_hint as dtypes_dispatch_hint
