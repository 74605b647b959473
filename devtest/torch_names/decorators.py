"""Decorators that set attributes on a test, retry it, or run it more than once.

Of the attributes, devtest reads only that of the leak check. The others are there for base classes
and plugins that were written for torch's framework.
"""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from devtest._base import introspection
from devtest._compat import torch_state
from devtest.core.global_state import scope_decorator
from devtest.core.marks import Decorator, Function, decorator_factory, each_test
from devtest.errors import with_note


@scope_decorator
def _strict_dynamo() -> Iterator[None]:
    torch_state.reset_dynamo()
    try:
        with torch_state.dynamo_errors_raised():
            yield
    finally:
        torch_state.reset_dynamo()


def markDynamoStrictTest(cls_or_func: Any = None, nopython: bool = False) -> Any:
    """Mark a class or a test as one in which dynamo's errors must not be suppressed.

    A class gets the attribute ``dynamo_strict``. A test runs with dynamo reset before and after it,
    and with its errors raised.

    Args:
        cls_or_func: The class or test to decorate. Without it, a decorator is returned.
        nopython: The value of a class's ``dynamo_strict_nopython`` attribute.
    """
    if cls_or_func is None:
        return lambda target: markDynamoStrictTest(target, nopython)
    if not isinstance(cls_or_func, type):
        return _strict_dynamo()(cls_or_func)
    return _set_attributes(dynamo_strict=True, dynamo_strict_nopython=nopython)(cls_or_func)


def unMarkDynamoStrictTest(cls: Any = None) -> Any:
    """Set ``dynamo_strict`` to False on a class or a test.

    Args:
        cls: The class or test to decorate. Without it, a decorator is returned.
    """
    return unMarkDynamoStrictTest if cls is None else _set_attributes(dynamo_strict=False)(cls)


@decorator_factory
def skipCUDAMemoryLeakCheckIf(condition: object) -> Decorator:
    """Exempt a test or a class from ``PYTORCH_TEST_CUDA_MEM_LEAK_CHECK``. It skips no test.

    Args:
        condition: Whether it is exempt.
    """
    return _set_attributes(_do_cuda_memory_leak_check=False) if condition else _set_attributes()


@decorator_factory
def skipCUDANonDefaultStreamIf(condition: object) -> Decorator:
    """Mark a test as needing the default CUDA stream, on which devtest runs every test anyway.

    Args:
        condition: Whether to set the attribute that torch's framework reads.
    """
    return _set_attributes(_do_cuda_non_default_stream=False) if condition else _set_attributes()


def _set_attributes(**attributes: bool) -> Decorator:
    def decorate(target: Any) -> Any:
        for name, value in attributes.items():
            setattr(target, name, value)
        return target

    return decorate


ADDRESS_IN_USE = "Address already in use"
CONNECT_TIMEOUT = "connect() timed out."

_MAX_ATTEMPTS = 10
_BACKOFF_SECONDS = 0.1


def retry_on_connect_failures(
    func: Any = None, connect_errors: str | Sequence[str] = ADDRESS_IN_USE
) -> Any:
    """Try a test up to ten times while it fails to connect, as when its port has been taken.

    Args:
        func: The test or class to decorate. Without it, a decorator is returned.
        connect_errors: A ``RuntimeError`` whose message contains one of these is retried. Case is
            ignored, since torch's stores and the system spell the same error differently.
    """
    texts = [connect_errors] if isinstance(connect_errors, str) else connect_errors

    def decorate(test: Function) -> Function:
        @functools.wraps(test)
        def retrying(*args: Any, **kwargs: Any) -> Any:
            for attempt in range(_MAX_ATTEMPTS):
                time.sleep(_BACKOFF_SECONDS * attempt)
                try:
                    return test(*args, **kwargs)
                except RuntimeError as error:
                    if not any(text.casefold() in str(error).casefold() for text in texts):
                        raise
                    last_error = error
            raise RuntimeError(
                f"Failing after {_MAX_ATTEMPTS} retries with error: {last_error}"
            ) from last_error

        return retrying

    return each_test(decorate) if func is None else each_test(decorate)(func)


@each_test
def coalescedonoff(test: Function) -> Function:
    """Run a test of sparse tensors with ``coalesced=True``, and then with ``coalesced=False``.

    Args:
        test: The test or class to decorate. The test takes a ``coalesced`` argument.
    """

    @functools.wraps(test)
    def run_twice(*args: Any, **kwargs: Any) -> Any:
        for coalesced in (True, False):
            with with_note(f"With coalesced={coalesced}."):
                result = test(*args, coalesced=coalesced, **kwargs)
        return result

    signature = introspection.signature(test)
    others = [value for name, value in signature.parameters.items() if name != "coalesced"]
    vars(run_twice)["__signature__"] = signature.replace(parameters=others)
    return run_twice
