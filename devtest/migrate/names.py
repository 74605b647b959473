"""Which of torch's modules and names devtest stands in for, and which names belong together."""

import lazy_loader

from devtest._base import PACKAGE_FOLDER

FRAMEWORK = "torch.testing._internal"


def _words(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _modules(names: str) -> frozenset[str]:
    return frozenset(f"{FRAMEWORK}.{name}" for name in names.split())


REPLACED = _modules(
    "common_utils common_device_type common_dtype common_cuda common_distributed "
    "common_methods_invocations opinfo.core opinfo.utils opinfo_helper common_modules "
    "common_optimizers common_nn two_tensor common_fsdp distributed._tensor.common_dtensor "
    "distributed.fake_pg distributed.checkpoint_utils distributed._shard.sharded_tensor "
    "logging_tensor logging_utils inductor_utils triton_utils common_mkldnn common_xpu"
)
"""The modules of torch's framework whose names devtest provides."""
PACKAGES = _modules("opinfo distributed distributed._shard distributed._tensor") | {FRAMEWORK}
"""The packages that contain those modules."""
MOVABLE_MODULES = REPLACED | PACKAGES
"""The modules that ``import devtest as ...`` can stand in for."""
INDIVISIBLE_GROUPS = (
    _modules("common_modules"),
    _modules("common_optimizers"),
    _modules("common_nn"),
    _modules("common_fsdp"),
    _modules("distributed._tensor.common_dtensor"),
    _modules("distributed._shard.sharded_tensor"),
    _modules("logging_tensor"),
    _modules("two_tensor optests common_subclass subclasses"),
)
"""Modules whose names depend on each other, as a model does on the class of its layers."""
REGISTERING_MODULES = _modules("distributed.fake_pg")
"""Modules that a file may import only for what the import registers."""
LOADED_BY_FRAMEWORK = frozenset(
    f"torch.{name}"
    for name in _words(
        "_dynamo.debug_utils _dynamo.test_case _dynamo.testing _functorch.aot_autograd "
        "_functorch.compile_utils _functorch.compilers _functorch.config _functorch.deprecated "
        "_functorch.make_functional _functorch.partitioners _higher_order_ops.triton_kernel_wrap "
        "_inductor.codecache _inductor.compile_fx _inductor.decomposition _inductor.ir "
        "_inductor.lowering _inductor.metrics _inductor.pattern_matcher _inductor.scheduler "
        "_inductor.select_algorithm _inductor.utils _numpy backends.xnnpack "
        "distributed._composable distributed._functional_collectives distributed._local_tensor "
        "distributed._shard distributed._state_dict_utils distributed._symmetric_memory "
        "distributed.fsdp distributed.nn distributed.tensor fx.experimental.optimization "
        "fx.experimental.recording fx.experimental.symbolic_shapes fx.passes.fake_tensor_prop "
        "nn.attention.flex_attention nn.utils._expanded_weights onnx.operators utils._device "
        "utils._sympy utils._triton utils.cpp_extension utils.flop_counter utils.mkldnn "
        "utils.module_tracker"
    )
)
"""Parts of torch that ``import torch`` leaves out, and that a test may use without importing."""
DERIVED_MODULES = ("torch._dynamo.test_case", "torch._inductor.test_case")
"""Modules outside the framework whose ``TestCase`` and ``run_tests`` are built on it."""

EXPORTED = frozenset(lazy_loader.attach_stub("devtest", f"{PACKAGE_FOLDER}/__init__.py")[2])
"""``devtest.__all__``, read from ``__init__.pyi``."""
_OWN = _words(
    "Accelerator argmax_coord assert_accurate assert_close assert_models_close assert_near "
    "calc_rel_diff check_op compute_smaller_dtype Defect DeviceFault DeviceType diff_models "
    "diff_runs dump enable_sim Finding ModelDiff OpCheckError OpSuite record Recording "
    "register_amd_ci register_cpu_ci register_cuda_ci register_device_type register_hpu_ci "
    "register_mps_ci register_npu_ci register_xpu_ci Report RunDiff try_unify_shape UsageError "
    "UsageWarning NeedsRealGpu RaceError SanitizerError"
)
"""devtest's own names. Where torch has one too, such as DeviceType, it means something else."""
COUNTERPARTS = EXPORTED - _OWN
"""The names that mean the same in devtest as in torch's framework."""
HOMONYMS = _modules(
    "inductor_utils.skipCUDAIf inductor_utils.skipXPUIf inductor_utils.skipCPUIf "
    "common_mkldnn.tf32_on"
)
"""The exceptions: torch has two things of each name, and devtest's is the other one."""

BASE_CLASSES = _words(
    "TestCase DeviceTypeTestBase MultiProcessTestCase MultiProcContinuousTest DistributedTestBase "
    "MultiThreadedTestCase NNTestCase DTensorTestBase DTensorOpTestBase DTensorContinuousTestBase "
    "FSDPTest FSDPTestMultiThread FSDPTestContinuous LocalDTensorTestBase LocalDTensorOpTestBase "
    "LocalDTensorContinuousTestBase ShardedTensorTestBase DynamoDistributedMultiProcTestCase "
    "TestGradients"
)
"""The test cases that both frameworks have."""
SKIPS = _words(
    "expectedFailure expectedFailureCPU expectedFailureCUDA expectedFailureHPU "
    "expectedFailureLazy expectedFailureMeta expectedFailureMPS expectedFailurePRIVATEUSE1 "
    "expectedFailureXLA expectedFailureXPU onlyAccelerator onlyCPU onlyCUDA "
    "onlyCUDAAndPRIVATEUSE1 onlyHPU onlyLazy onlyMeta onlyMPS onlyNativeDeviceTypes "
    "onlyNativeDeviceTypesAnd onlyOn onlyOnCPUAndCUDA onlyPRIVATEUSE1 onlyXLA onlyXPU skipCPU "
    "skipCPUIf skipCPUIfNoFFT skipCPUIfNoLapack skipCPUIfNoMkl skipCPUIfNoMkldnn "
    "skipCPUIfNoMklSparse skipCUDA skipCUDAIf skipCUDAIfCudnnVersionLessThan skipCUDAIfMiopen "
    "skipCUDAIfNoCudnn skipCUDAIfNoCusolver skipCUDAIfNoMagma skipCUDAIfNoMagmaAndNoCusolver "
    "skipCUDAIfNoMiopen skipCUDAIfNotRocm skipCUDAIfRocm skipCUDAIfRocmVersionLessThan "
    "skipCUDAIfVersionLessThan skipGPUIf skipHPU skipHPUIf skipIf skipIfMPS skipLazy skipLazyIf "
    "skipMeta skipMetaIf skipMPS skipMPSIf skipPRIVATEUSE1 skipPRIVATEUSE1If skipXLA skipXLAIf "
    "skipXPU skipXPUIf skipCUDAIfNotMiopenSuggestNHWC skipCUDAIfNoSparseGeneric "
    "expectedFailureMPSPre14"
)
"""Skips and expected failures. torch's wrap the test, whereas devtest's only mark it."""
FUNCTION_WRAPPERS = (SKIPS - {"skipIfMPS"}) | _words(
    "deviceCountAtLeast disable_gc disablecuDNN disableMkldnn largeTensorTest "
    "nccl_skip_if_lt_x_gpu reduced_f32_on_and_off require_n_gpus_for_nccl_backend "
    "retry_on_connect_failures set_default_dtype skip_if_lt_x_gpu skip_if_no_gpu "
    "skip_unless_torch_gpu slowTest slowTestIf suppress_warnings tf32_enabled tf32_off tf32_on "
    "tf32_on_and_off with_comms with_dist_debug_levels with_nccl_blocking_wait with_temp_dir "
    "with_tf32_off wrapDeterministicFlagAPITest"
)
"""torch's decorators that turn a class into a function, so that no runner finds its tests."""
GENERATORS = _words(
    "DeviceTypeTestBase get_device_type_test_bases instantiate_device_type_tests "
    "instantiate_parametrized_tests"
)
"""What generates tests. torch's ignore devtest's decorators, whereas devtest's read both kinds."""
OPERATOR_DECORATORS = _words("OpDTypes ops skip skipOps xfail")
"""The decorators that generate tests from a list of operators, and their arguments."""
DECORATORS = OPERATOR_DECORATORS | _words(
    "decorateIf deviceCountAtLeast dtypes dtypesIfCPU dtypesIfCUDA dtypesIfHPU dtypesIfLazy "
    "dtypesIfMeta dtypesIfMPS dtypesIfPRIVATEUSE1 dtypesIfXLA dtypesIfXPU modules optims "
    "parametrize precisionOverride reparametrize subtest swap tol toleranceOverride"
)
"""The decorators that work only through a generator, and their arguments."""
OPERATOR_DATABASES = _words(
    "binary_ufuncs binary_ufuncs_and_refs masked_ops op_db ops_and_refs reduction_ops "
    "reference_filtered_ops reference_masked_ops shape_funcs sparse_csr_unary_ufuncs "
    "sparse_masked_reduction_ops sparse_reduction_ops sparse_unary_ufuncs spectral_funcs "
    "unary_ufuncs"
)
DATABASES = OPERATOR_DATABASES | _words("module_db optim_db")
"""The lists that devtest has with other entries and samples, so that a swap changes the tests."""
OPINFO_PARTS = OPERATOR_DATABASES | _words(
    "all_types all_types_and all_types_and_complex all_types_and_complex_and all_types_and_half "
    "all_types_complex_float8_and BinaryUfuncInfo complex_types complex_types_and custom_types "
    "DecorateInfo double_types dtype_name dtypes_dispatch_hint empty_types ErrorInput "
    "float8_types float8_types_and float_to_corresponding_complex_type_map "
    "floating_and_complex_types floating_and_complex_types_and floating_types floating_types_and "
    "floating_types_and_half get_all_complex_dtypes get_all_dtypes get_all_fp_dtypes "
    "get_all_int_dtypes get_all_math_dtypes get_all_qint_dtypes get_supported_dtypes "
    "integral_types integral_types_and OpInfo ReductionOpInfo SampleInput SkipInfo UnaryUfuncInfo "
    "_dispatch_dtypes"
)
"""The parts of an ``OpInfo``. torch checks their types, so they cannot be mixed with torch's."""

OPERATOR_MODULES = _modules(
    "common_methods_invocations opinfo autograd_function_db custom_op_db hop_db common_mps"
)
PLAIN_VALUES = _words("XS S M L mask_not_all_zeros")
"""Names in those modules that involve no ``OpInfo``, and so can be mixed with devtest's names."""

PREPARED_BY_RUN_TESTS = _modules(
    "jit_utils common_jit common_utils.GRAPH_EXECUTOR common_utils.enable_profiling_mode "
    "common_utils.enable_profiling_mode_for_profiling_tests common_utils.UNITTEST_ARGS"
)
"""Modules and names that work only after torch's ``run_tests`` has set them up."""
RUNNER_SETTINGS = _words(
    "TIMEOUT_OVERRIDE device_type_test_bases CPUTestBase CUDATestBase HPUTestBase LazyTestBase "
    "MPSTestBase PrivateUse1TestBase XPUTestBase disabled_tests_dict slow_tests_dict"
)
"""Objects that a file imports in order to change how torch's framework runs its tests."""

BASE_MEMBERS = _words(
    "assertAtenOp assertExpectedInlineMunged enforceNonDefaultStream generate_simple_inputs "
    "genSparseBSCTensor genSparseBSRTensor genSparseCSCTensor genSparseCSRTensor "
    "genSparseCompressedTensor remove_comment_lines remove_empty_lines wrap_method_with_policy "
    "wrap_with_cuda_policy wrap_with_policy _attempt_load_from_subprocess _make_crow_indices "
    "_ignore_not_implemented_error _precision _rel_tol _remove_ansi_escape _run_custom "
    "join_or_run pid_to_pipe skip_return_code_checks special_return_code_checks "
    "_check_return_codes _event_listener _join_processes _ensure_processes_spawned "
    "_run_test_given_id _worker_loop poison_pill exception_queue run_test_with_threaded_pg "
    "_join_threads _train_for_several_steps _test_fsdp_parity _check_cpu_offload global_store "
    "_check_backward_prefetch _check_forward_prefetch _handle_test_skip _processes_spawned "
    "_orig_fake_mode_lock _jacobian _flatten_tensors _analytical_jacobian _numerical_jacobian"
)
"""Members of torch's test cases that a subclass may use or override. devtest has none."""
GENERATOR_MEMBERS = _words(
    "bypass_device_restrictions instantiate_test op_allowlist op_overrides parametrize_fn "
    "test_exclusions _get_dtypes _get_precision_override"
)
"""The same, for the classes that torch's generator makes."""


def is_within(dotted: str, *parents: str) -> bool:
    """Return whether a dotted name is one of ``parents``, or is inside one."""
    return any(dotted == parent or dotted.startswith(f"{parent}.") for parent in parents)


def replaced_module(dotted: str) -> str | None:
    """Return the replaced module that a dotted name is, or is inside."""
    return next((module for module in REPLACED if is_within(dotted, module)), None)


def short_name(dotted: str) -> str:
    return dotted.removeprefix(f"{FRAMEWORK}.")
