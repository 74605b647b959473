"""Running a rank's test under other settings of ``torch.distributed``."""

import functools
import itertools
import os
import sys
import unittest
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from devtest._base import settings
from devtest.core.global_state import scope_decorator
from devtest.core.marks import Decorator, Function, decorator_factory, each_test
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

_ASYNC_ERRORS_KEY = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


@scope_decorator
def _blocking_wait() -> Iterator[None]:
    # The two ways to handle errors exclude each other.
    with settings.exported({"TORCH_NCCL_BLOCKING_WAIT": "1", _ASYNC_ERRORS_KEY: "0"}):
        del os.environ[_ASYNC_ERRORS_KEY]
        yield


with_nccl_blocking_wait = _blocking_wait()
"""Makes the NCCL groups that a test creates wait for each operation, and raise its error."""


@decorator_factory
def with_dist_debug_levels(levels: Iterable[str]) -> Decorator:
    """Run a test once at each level of ``TORCH_DISTRIBUTED_DEBUG``: OFF, INFO or DETAIL."""
    levels = list(levels)
    if not levels:
        raise UsageError("with no level, the test would never run.")

    def decorate(test: Function) -> Function:
        @functools.wraps(test)
        def at_each_level(*args: Any, **kwargs: Any) -> Any:
            try:
                for level in levels:
                    with settings.exported({"TORCH_DISTRIBUTED_DEBUG": level}):
                        dist.set_debug_level_from_env()
                        result = test(*args, **kwargs)
                        _barrier()
            finally:
                dist.set_debug_level_from_env()
            return result

        return at_each_level

    return each_test(decorate)


def run_subtests(
    cls_inst: unittest.TestCase,
    subtest_config: Mapping[str, Iterable[Any]],
    test_fn: Function,
    *test_args: Any,
    **test_kwargs: Any,
) -> None:
    """Call ``test_fn`` as a subtest for each combination of the keywords in ``subtest_config``."""
    combinations = list(itertools.product(*subtest_config.values()))
    if not combinations:
        raise UsageError("run_subtests has a keyword with no values, so nothing would run.")
    for values in combinations:
        keywords = dict(zip(subtest_config, values, strict=True))
        with cls_inst.subTest(**keywords):
            if dynamo := sys.modules.get("torch._dynamo"):
                dynamo.reset()
            test_fn(*test_args, **test_kwargs, **keywords)
        _barrier()


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()
