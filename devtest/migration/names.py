"""Which of torch's modules and names devtest stands in for, and which names belong together."""

import ast
from pathlib import Path

FRAMEWORK = "torch.testing._internal"


def _words(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _modules(names: str) -> frozenset[str]:
    return frozenset(f"{FRAMEWORK}.{name}" for name in names.split())


REPLACED = _modules(
    "common_utils common_device_type common_dtype common_cuda common_distributed "
    "common_methods_invocations opinfo.core opinfo.utils opinfo_helper"
)
PACKAGES = frozenset({FRAMEWORK, f"{FRAMEWORK}.opinfo"})
"""What holds those modules."""
DERIVED = ("torch._dynamo.test_case", "torch._inductor.test_case")
"""Modules outside the framework whose ``TestCase`` and ``run_tests`` are built on it."""

_STUB = ast.parse(Path(__file__).parent.with_name("__init__.pyi").read_text(encoding="utf-8"))
_HOMES = {
    alias.name: statement.module or ""
    for statement in _STUB.body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}


def _defined_in(*homes: str) -> frozenset[str]:
    return frozenset(name for name, home in _HOMES.items() if home.startswith(homes))


EXPORTED = frozenset(_HOMES)
# Where torch has one of devtest's own names, such as DeviceType, it means something else by it.
_OWN = _defined_in("checks", "compare", "devices", "dumps", "errors", "opinfo.defects", "suites")
COUNTERPARTS = (EXPORTED - _OWN) | _defined_in("checks.gradients", "devices.selection")

BASES = _words(
    "TestCase DeviceTypeTestBase MultiProcessTestCase MultiProcContinuousTest DistributedTestBase "
    "MultiThreadedTestCase"
)
CONDITIONS = _defined_in("generate.conditions", "support.libraries") - {"NATIVE_DEVICES"}
"""Skips and expected failures that are marks here, and that wrap the test in torch."""
GENERATION = _defined_in(
    "case.overrides",
    "generate.device_case",
    "generate.dtype_axis",
    "generate.instantiate",
    "generate.parameters",
    "opinfo.axis",
) | {"deviceCountAtLeast", "skipOps", "skip", "xfail"}
"""The two calls that instantiate, and the decorators that only they read."""
DATABASES = _defined_in("opdb")
OPERATORS = (_defined_in("opinfo", "tensors.dtype_sets") | DATABASES) - GENERATION - _OWN
"""What an ``OpInfo`` is made of. torch checks the types of these."""

OPERATOR_MODULES = _modules(
    "common_methods_invocations opinfo autograd_function_db custom_op_db hop_db common_mps"
)
SIZES = _words("XS S M L")
"""Plain integers in those modules."""

PREPARED_BY_RUN_TESTS = _modules(
    "jit_utils common_jit common_utils.GRAPH_EXECUTOR common_utils.enable_profiling_mode "
    "common_utils.enable_profiling_mode_for_profiling_tests common_utils.UNITTEST_ARGS"
)
CONTROLS = _words(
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
    "_join_threads"
)
"""What torch's test cases have for a subclass to use or override, and devtest's lack."""
GENERATOR_MEMBERS = _words(
    "bypass_device_restrictions instantiate_test op_allowlist op_overrides parametrize_fn "
    "set_test_configs test_exclusions _get_dtypes _get_precision_override"
)
"""The same for torch's generator."""


def is_within(dotted: str, *parents: str) -> bool:
    """Say whether a dotted name is one of ``parents``, or lies below one."""
    return any(dotted == parent or dotted.startswith(f"{parent}.") for parent in parents)


def replaced_module(dotted: str) -> str | None:
    """Return the replaced module that a dotted name is, or lies in."""
    return next((module for module in REPLACED if is_within(dotted, module)), None)


def short(dotted: str) -> str:
    return dotted.removeprefix(f"{FRAMEWORK}.")
