"""Decorators that set the attributes that torch's do.

devtest reads the one for its leak check. The others are for base classes and plugins.
"""

from collections.abc import Iterator
from typing import Any

from devtest.core.global_state import scope_decorator
from devtest.core.marks import Decorator, decorator_factory


@scope_decorator
def _strict_dynamo() -> Iterator[None]:
    import torch._dynamo

    torch._dynamo.reset()
    try:
        with torch._dynamo.config.patch(suppress_errors=False):
            yield
    finally:
        torch._dynamo.reset()


def markDynamoStrictTest(cls_or_func: Any = None, nopython: bool = False) -> Any:
    """Set ``dynamo_strict`` on a class. On a test, start dynamo afresh and let its errors out."""
    if cls_or_func is None:
        return lambda target: markDynamoStrictTest(target, nopython)
    if not isinstance(cls_or_func, type):
        return _strict_dynamo()(cls_or_func)
    return _setting(dynamo_strict=True, dynamo_strict_nopython=nopython)(cls_or_func)


def unMarkDynamoStrictTest(cls: Any = None) -> Any:
    """Clear ``dynamo_strict`` on a class or a test."""
    return unMarkDynamoStrictTest if cls is None else _setting(dynamo_strict=False)(cls)


@decorator_factory
def skipCUDAMemoryLeakCheckIf(condition: object) -> Decorator:
    """Exempt a test or a class from ``PYTORCH_TEST_CUDA_MEM_LEAK_CHECK``. It skips no test."""
    return _setting(_do_cuda_memory_leak_check=False) if condition else _setting()


@decorator_factory
def skipCUDANonDefaultStreamIf(condition: object) -> Decorator:
    """Keep a test on the default CUDA stream, where devtest runs every test."""
    return _setting(_do_cuda_non_default_stream=False) if condition else _setting()


def _setting(**attributes: bool) -> Decorator:
    def decorate(target: Any) -> Any:
        for name, value in attributes.items():
            setattr(target, name, value)
        return target

    return decorate
