"""TensorFloat-32, in which recent GPUs multiply float32 values with ten bits of mantissa."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from devtest._base import introspection
from devtest.core.global_state import override_setting, scope_decorator, with_note
from devtest.core.marks import Decorator, Function, decorator_factory, each_test
from devtest.devices.registry import type_of

T = TypeVar("T")

dtype2prec_DONTUSE = {
    torch.float64: 1e-5,
    torch.float32: 1e-5,
    torch.float16: 1e-2,
    torch.bfloat16: 1e-1,
}

# torch keeps a precision for each of these, beside two older switches that write to all of them.
_KERNELS = (("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul"))


def _older_switch(read: Callable[[], T], default: T) -> T:
    try:
        return read()
    except RuntimeError:  # The program has set a kernel's precision directly.
        return default


@scope_decorator
def _tf32(allowed: bool) -> Iterator[None]:
    matmul = _older_switch(torch.get_float32_matmul_precision, "highest")
    cudnn = _older_switch(torch._C._get_cudnn_allow_tf32, True)
    precisions = {kernel: torch._C._get_fp32_precision_getter(*kernel) for kernel in _KERNELS}
    try:
        torch._C._set_cublas_allow_tf32(allowed)
        torch._C._set_cudnn_allow_tf32(allowed)
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch._C._set_cudnn_allow_tf32(cudnn)
        for kernel, precision in precisions.items():
            torch._C._set_fp32_precision_setter(*kernel, precision)


@scope_decorator
def tf32_off() -> Iterator[None]:
    """Make cuBLAS and cuDNN compute float32 in full precision."""
    with _tf32(False):
        yield


@scope_decorator
def tf32_enabled() -> Iterator[None]:
    """Let cuBLAS and cuDNN use TF32."""
    with _tf32(True):
        yield


@scope_decorator
def tf32_on(self: Any, tf32_precision: float = 1e-5) -> Iterator[None]:
    """Let cuBLAS and cuDNN use TF32, and make ``tf32_precision`` the test's ``precision``."""
    read = functools.partial(getattr, self, "precision", 0)
    with (
        _tf32(True),
        override_setting(read, functools.partial(setattr, self, "precision"), tf32_precision),
    ):
        yield


with_tf32_off = tf32_off()


@decorator_factory
def tf32_on_and_off(tf32_precision: float = 1e-5, *, only_if: object = True) -> Decorator:
    """Run a test with TF32 off, then with it on and ``tf32_precision`` as its ``precision``.

    It runs just once, as it is, where the GPU, its ``device`` or its ``dtype`` has no TF32.
    """

    def decorate(test: Function) -> Function:
        @functools.wraps(test)
        def both_ways(self: Any, *args: Any, **kwargs: Any) -> Any:
            names = introspection.signature(test).parameters
            positional = dict(zip(names, (self, *args), strict=False))
            if not (only_if and _could_use_tf32(positional | kwargs)):
                return test(self, *args, **kwargs)
            with tf32_off(), with_note("TF32 was off."):
                test(self, *args, **kwargs)
            with tf32_on(self, tf32_precision), with_note("TF32 was on. With it off, this passed."):
                return test(self, *args, **kwargs)

        return both_ways

    return each_test(decorate)


def _could_use_tf32(arguments: Mapping[str, Any]) -> bool:
    return (
        type_of(arguments.get("device", "cuda")) == "cuda"
        and arguments.get("dtype", torch.float32) in (torch.float32, torch.complex64)
        and torch.cuda.is_available()
        and torch.cuda.is_tf32_supported()
    )
