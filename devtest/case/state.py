"""The state guard: torch's global settings, saved before a test and put back after it."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import _C
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode

# Each has a _get_ and a _set_ function in torch._C.
_C_SETTINGS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "nnpack_enabled", "qengine"),
    *("mkldnn_enabled", "mkldnn_deterministic", "deterministic_fill_uninitialized_memory"),
    *("warnAlways", "torch_function_state", "float32_matmul_precision", "cudnn_allow_tf32"),
)


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _set_deterministic(mode: bool) -> None:
    warn_only = _C._get_deterministic_algorithms_warn_only()
    # The public function also tells inductor, at the price of importing it.
    if "torch._inductor.config" in sys.modules:
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)
    else:
        _C._set_deterministic_algorithms(mode, warn_only=warn_only)


def _set_warn_only(warn_only: bool) -> None:
    _C._set_deterministic_algorithms(_C._get_deterministic_algorithms(), warn_only=warn_only)


def _set_default_device(context: Any) -> None:
    torch.set_default_device(context and context.device)


def _set_cublas(setter: Callable[..., object]) -> Callable[[Any], object]:
    return lambda value: setter(*value) if isinstance(value, tuple) else setter(value)


def _settings() -> list[_Setting]:
    """List the settings in the order of their restoration: a general one before a specific one.

    They go through torch's C functions, since each getter runs twice for every test.
    """
    partial = functools.partial
    printing = vars(torch._tensor_str.PRINT_OPTS)
    futures = torch.__future__
    settings = [
        _Setting(torch.get_default_dtype, torch.set_default_dtype),
        _Setting(
            partial(getattr, torch._GLOBAL_DEVICE_CONTEXT, "device_context", None),
            _set_default_device,
        ),
        _Setting(torch.is_grad_enabled, _C._set_grad_enabled),
        _Setting(_C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled),
        _Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        _Setting(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        _Setting(torch.get_num_threads, torch.set_num_threads),
        _Setting(_C._get_deterministic_algorithms, _set_deterministic),
        _Setting(_C._get_deterministic_algorithms_warn_only, _set_warn_only),
        _Setting(_C._is_multithreading_enabled, _C._set_multithreading_enabled),
        _Setting(_C._check_sparse_tensor_invariants, _C._set_check_sparse_tensor_invariants),
        # torch has no getter for this one, but it also governs Python's own floats.
        _Setting(partial(operator.eq, 5e-324, 0.0), torch.set_flush_denormal),
        _Setting(printing.copy, printing.update),
        _Setting(
            futures.get_swap_module_params_on_conversion,
            futures.set_swap_module_params_on_conversion,
        ),
        _Setting(
            futures.get_overwrite_module_params_on_conversion,
            futures.set_overwrite_module_params_on_conversion,
        ),
    ]
    for name in _C_SETTINGS:
        settings.append(_Setting(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")))
    for dtype in ("fp16", "bf16"):
        name = f"cublas_allow_{dtype}_reduced_precision_reduction"
        settings.append(
            _Setting(getattr(_C, f"_get_{name}"), _set_cublas(getattr(_C, f"_set_{name}")))
        )
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        getter, setter = f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}"
        settings.append(_Setting(getattr(_C, getter), getattr(_C, setter)))
    for device in ("cpu", "cuda", "privateuseone"):
        for get, set_ in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            settings.append(_Setting(partial(get, device), partial(set_, device)))
    operations = ("all", "matmul", "conv", "rnn")
    for key in [("generic", "all"), *((b, op) for b in ("cuda", "mkldnn") for op in operations)]:
        read, write = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
        settings.append(_Setting(partial(read, *key), partial(write, *key)))
    return settings


_SETTINGS = _settings()
_GETTERS = [setting.get for setting in _SETTINGS]
_UNREADABLE = object()


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # The older TF32 flags refuse to answer once the newer ones are set.
        return _UNREADABLE


def _read_all() -> list[Any]:
    try:
        return list(map(operator.call, _GETTERS))
    except RuntimeError:
        return list(map(_read, _GETTERS))


def _mode_depths() -> tuple[int, int]:
    return _C._len_torch_function_stack(), _C._len_torch_dispatch_stack()


class SavedState:
    """torch's global settings at one moment."""

    __slots__ = ("_depths", "_values")

    def __init__(self) -> None:
        self._values = _read_all()
        self._depths = _mode_depths()

    def restore(self) -> list[object]:
        """Put the settings back. Return the torch function modes that had to be closed by force."""
        if _read_all() != self._values:
            for setting, value in zip(_SETTINGS, self._values, strict=True):
                if value is not _UNREADABLE and _read(setting.get) != value:
                    setting.set(value)
        return [] if _mode_depths() == self._depths else self._close_modes()

    def _close_modes(self) -> list[object]:
        function_depth, dispatch_depth = self._depths
        for mode in reversed(_get_current_dispatch_mode_stack()[dispatch_depth:]):
            _pop_mode(getattr(mode, "_mode_key", None))
        leaked: list[object] = _get_current_function_mode_stack()[function_depth:]
        for _ in leaked:
            _C._pop_torch_function_stack()
        return leaked
