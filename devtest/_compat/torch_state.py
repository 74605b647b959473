"""torch's global state: its settings, and the stacks of function and dispatch modes."""

import contextlib
import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import _C

from devtest._compat.torch_ops import dispatch_mode_depth

# Each has a _get_ and a _set_ function in torch._C.
_C_SETTINGS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "nnpack_enabled", "qengine"),
    *("mkldnn_enabled", "mkldnn_deterministic", "deterministic_fill_uninitialized_memory"),
    *("warnAlways", "torch_function_state", "sdp_priority_order"),
    *("cublas_allow_fp16_accumulation", "math_sdp_allow_fp16_bf16_reduction"),
)
_CUBLAS_REDUCTIONS = [f"cublas_allow_{x}_reduced_precision_reduction" for x in ("fp16", "bf16")]

# torch keeps a float32 precision for each of these. One that is "none" inherits its group's.
_PRECISION_GROUPS = [(backend, "all") for backend in ("generic", "cuda", "mkldnn")]
_PRECISION_KERNELS = [(b, op) for b in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]

UNREADABLE = object()
READ_ERRORS = (RuntimeError, OSError)
"""The older TF32 getters raise once the newer flags are set, as getcwd does in a deleted folder."""

_inference_guards: set[torch.inference_mode] = set()
"""They are kept alive, because destroying a guard restores the state from before it."""


class GlobalSetting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]

    def read(self) -> Any:
        """Return the value, or ``UNREADABLE``."""
        try:
            return self.get()
        except READ_ERRORS:
            return UNREADABLE

    def restore(self, value: Any) -> None:
        """Set a value that ``read`` gave, unless the setting still has it."""
        if value is not UNREADABLE and self.read() != value:
            self.set(value)


def restore_settings(settings: list[GlobalSetting], values: list[Any]) -> None:
    """Restore each changed setting, and again in reverse, since one may overwrite another."""
    pairs = [*zip(settings, values, strict=True)]
    for setting, value in (*pairs, *reversed(pairs)):
        setting.restore(value)


def global_settings() -> list[GlobalSetting]:
    """List torch's settings in the order in which to restore them: general ones first.

    Each getter runs twice for every test, so most are C functions and not their public wrappers.
    A setting is left out if this release of torch lacks its getter or its setter.
    """
    settings = [
        GlobalSetting(torch.is_inference_mode_enabled, _set_inference_mode),
        _setting("get_default_dtype", "set_default_dtype"),
        _setting("is_grad_enabled", "set_grad_enabled"),
        _setting("_C._is_fwd_grad_enabled", "_C._set_fwd_grad_enabled"),
        _setting("is_autocast_cache_enabled", "set_autocast_cache_enabled"),
        _setting("backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"),
        _setting("is_anomaly_enabled", "set_anomaly_enabled"),
        _setting("get_num_threads", "set_num_threads"),
        GlobalSetting(_find("_C._get_deterministic_algorithms"), _set_deterministic),
        GlobalSetting(_find("_C._get_deterministic_algorithms_warn_only"), _set_warn_only),
        _setting("_C._is_multithreading_enabled", "_C._set_multithreading_enabled"),
        _setting("_C._check_sparse_tensor_invariants", "_C._set_check_sparse_tensor_invariants"),
        _setting("_tensor_str.PRINT_OPTS.__dict__.copy", "_tensor_str.PRINT_OPTS.__dict__.update"),
    ]
    for name in ("swap_module_params_on_conversion", "overwrite_module_params_on_conversion"):
        settings.append(_setting(f"__future__.get_{name}", f"__future__.set_{name}"))
    if per_thread := _find("_GLOBAL_DEVICE_CONTEXT"):
        # getattr with a default takes five times as long when the attribute is absent.
        settings.append(
            GlobalSetting(lambda: per_thread.__dict__.get("device_context"), _set_default_device)
        )
    settings += map(_c_setting, _C_SETTINGS)
    settings += map(_cublas_reduction, _CUBLAS_REDUCTIONS)
    for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable"):
        settings.append(_setting(f"_C._get_{kernel}_sdp_enabled", f"_C._set_sdp_use_{kernel}"))
    for device in ("cpu", "cuda", "mps", "xpu", "privateuseone"):
        settings.append(_setting("is_autocast_enabled", "set_autocast_enabled", device))
        settings.append(_setting("get_autocast_dtype", "set_autocast_dtype", device))
    settings += [*map(_precision, _PRECISION_GROUPS), *_kernel_precisions()]
    return [setting for setting in settings if None not in setting]


def _c_setting(name: str) -> GlobalSetting:
    return _setting(f"_C._get_{name}", f"_C._set_{name}")


def _cublas_reduction(name: str) -> GlobalSetting:
    """Its getter returns a tuple of the setter's arguments in some releases of torch."""
    get, put = setting = _c_setting(name)
    if None in setting:
        return setting
    return GlobalSetting(get, lambda value: put(*value) if isinstance(value, tuple) else put(value))


def _precision(key: tuple[str, str]) -> GlobalSetting:
    return _setting("_C._get_fp32_precision_getter", "_C._set_fp32_precision_setter", *key)


def _kernel_precisions() -> list[GlobalSetting]:
    """List the precisions, and then the two older switches, which read and write several."""
    return [*map(_precision, _PRECISION_KERNELS), *_OLDER_TF32_SWITCHES]


def _setting(getter: str, setter: str, *arguments: str) -> GlobalSetting:
    return GlobalSetting(_find(getter, *arguments), _find(setter, *arguments))


def _find(path: str, *arguments: str) -> Any:
    """Return what torch has at ``path``, with ``arguments`` bound, or None if it has nothing."""
    try:
        found = operator.attrgetter(path)(torch)
    except AttributeError:
        return None
    return functools.partial(found, *arguments) if arguments else found


# They are looked up now, because tf32_allowed replaces a getter for the length of its block.
_OLDER_TF32_SWITCHES = [_c_setting("cudnn_allow_tf32"), _c_setting("float32_matmul_precision")]


def _set_inference_mode(enabled: bool) -> None:
    """Enter a guard and never leave it, since torch has no setter for this mode."""
    guard = torch.inference_mode(enabled)
    guard.__enter__()
    # This finds the test's own guard too, which could otherwise be destroyed during a later test.
    _inference_guards.update(x for x in gc.get_objects() if type(x) is torch.inference_mode)


def _set_deterministic(mode: bool) -> None:
    warn_only = _C._get_deterministic_algorithms_warn_only()
    # The public function also configures inductor, and imports it to do so, which is slow.
    if "torch._inductor.config" in sys.modules:
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)
    else:
        _C._set_deterministic_algorithms(mode, warn_only=warn_only)


def _set_warn_only(warn_only: bool) -> None:
    _C._set_deterministic_algorithms(_C._get_deterministic_algorithms(), warn_only=warn_only)


def _set_default_device(context: Any) -> None:
    torch.set_default_device(context and context.device)


function_mode_depth: Callable[[], int] = _find("_C._len_torch_function_stack") or (lambda: 0)


def pop_function_modes(depth: int) -> list[object]:
    """Remove the torch function modes above ``depth``. Return them, outermost first."""
    return [_C._pop_torch_function_stack() for _ in range(depth, function_mode_depth())][::-1]


def pop_dispatch_modes(depth: int) -> None:
    """Remove the dispatch modes above ``depth``, without running their own ``__exit__``."""
    for index in reversed(range(depth, dispatch_mode_depth())):
        mode = _C._get_dispatch_stack_at(index)
        if getattr(mode, "old_dispatch_mode_flags", None):  # Entering it also set global flags.
            torch.utils._python_dispatch.TorchDispatchMode.__exit__(mode, None, None, None)
        else:
            _C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))


def reset_dynamo() -> None:
    """Empty the caches of ``torch.compile``, without importing it if nothing else has."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()


privateuse1_name: Callable[[], str] = getattr(
    _C, "_get_privateuse1_backend_name", lambda: "privateuseone"
)
"""Return the name under which a vendor registered its back end, or torch's placeholder."""


def is_in_bad_fork(device_type: str) -> bool:
    """Return whether this process cannot use a device type, because its parent initialized it."""
    check = getattr(getattr(torch, device_type, None), "_is_in_bad_fork", None)
    return bool(check and check())


def has_cuda_context(index: int) -> bool:
    """Return whether this process has a context on a GPU, without creating one."""
    return bool(_C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


def select_cuda_device(index: int) -> None:
    """Make a GPU the current one. Unlike ``set_device``, this creates no context on it."""
    torch.cuda._maybe_exchange_device(index)


def clear_cublas_workspaces() -> None:
    """Free the scratch memory that cuBLAS keeps, if this build of torch has any."""
    if clear := getattr(_C, "_cuda_clearCublasWorkspaces", None):
        clear()


@functools.cache  # A second start would register the kernels again, which torch refuses.
def start_lazy_backend() -> None:
    """Start the TorchScript back end of lazy tensors."""
    import torch._lazy.metrics
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


@contextlib.contextmanager
def dynamo_errors_raised() -> Iterator[None]:
    """Have ``torch.compile`` raise its errors in the block, and not fall back to eager mode."""
    import torch._dynamo

    with torch._dynamo.config.patch(suppress_errors=False):
        yield


def has_lapack() -> bool:
    return bool(_find("_C.has_lapack"))


def has_fft() -> bool:
    return bool(_find("_C.has_spectral"))


def has_arm_compute_library() -> bool:
    """Return whether oneDNN was built with the Arm Compute Library."""
    is_supported = _find("ops.mkldnn._is_mkldnn_acl_supported")
    return bool(torch.backends.mkldnn.is_available() and is_supported and is_supported())


def backend_enabled(name: str) -> GlobalSetting:
    """Return ``torch.backends.<name>.enabled``, even if torch's framework has made it read-only."""
    return GlobalSetting(getattr(_C, f"_get_{name}_enabled"), getattr(_C, f"_set_{name}_enabled"))


def typed_storage_warning() -> GlobalSetting:
    """Return the setting that makes every use of ``TypedStorage`` warn."""
    return GlobalSetting(
        torch.storage._get_always_warn_typed_storage_removal,
        torch.storage._set_always_warn_typed_storage_removal,
    )


@contextlib.contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    """Let cuBLAS and cuDNN use TF32 in the block, or forbid it.

    cuDNN's precisions start in a state that no setter can bring back: TF32, unless their group has
    a precision. So they are changed through the group, and written only if they do not follow it.
    """
    wanted = "tf32" if allowed else "ieee"
    with _precisions_restored(), _cudnn_switch_readable():
        _precision(("cuda", "all")).set(wanted)
        _C._set_cublas_allow_tf32(allowed)
        for operation in ("matmul", "conv", "rnn"):
            _precision(("cuda", operation)).restore(wanted)
        yield


@contextlib.contextmanager
def _precisions_restored() -> Iterator[None]:
    """Restore the float32 precisions afterwards, so that those which were inherited still are."""
    groups, kernels = [*map(_precision, _PRECISION_GROUPS)], _kernel_precisions()

    def clear_groups() -> list[str]:
        """Without a group's precision, the getters below it return their own values."""
        own_values = []
        for group in groups:
            own_values.append(group.get())
            group.set("none")
        return own_values

    group_values = clear_groups()
    kernel_values = [setting.read() for setting in kernels]
    if kernel_values[-1] is UNREADABLE:  # The older switch for matmul, which the block will write.
        for backend in ("cuda", "mkldnn"):
            _precision((backend, "matmul")).set("ieee")
        kernel_values[-1] = kernels[-1].read()
        restore_settings(kernels, kernel_values)
    restore_settings(groups[::-1], group_values[::-1])
    try:
        yield
    finally:
        clear_groups()
        restore_settings(kernels, kernel_values)
        restore_settings(groups[::-1], group_values[::-1])


@contextlib.contextmanager
def _cudnn_switch_readable() -> Iterator[None]:
    """Make ``cudnn.allow_tf32`` report the precision of convolutions in the block.

    torch's getter raises if the two disagree, and ``cudnn.flags()`` and inductor call it.
    """
    attribute = vars(type(torch.backends.cudnn))["allow_tf32"]
    before = _C._get_cudnn_allow_tf32, attribute.getter
    _C._get_cudnn_allow_tf32 = attribute.getter = _convolutions_use_tf32
    try:
        yield
    finally:
        _C._get_cudnn_allow_tf32, attribute.getter = before


def _convolutions_use_tf32() -> bool:
    return _C._get_fp32_precision_getter("cuda", "conv") == "tf32"


@contextlib.contextmanager
def float32_accumulation() -> Iterator[None]:
    """Make cuBLAS and the math kernel of attention add 16-bit floats in float32 in the block."""
    names = ("cublas_allow_fp16_accumulation", "math_sdp_allow_fp16_bf16_reduction")
    with contextlib.ExitStack() as stack:
        for setting in (*map(_c_setting, names), *map(_cublas_reduction, _CUBLAS_REDUCTIONS)):
            if None not in setting:
                before = setting.get()
                stack.callback(setting.set, before)
                setting.set((False, *before[1:]) if isinstance(before, tuple) else False)
        yield


def run_lazy_graph() -> None:
    """Compute the pending tensors of the "lazy" device."""
    from torch._lazy import mark_step

    mark_step()
