"""Running a rank's test under other settings of ``torch.distributed``."""

import contextlib
import functools
import itertools
import sys
import unittest
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from devtest.case.marks import Decorator, Function, each_test, factory
from devtest.case.scope import scope
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True


@contextlib.contextmanager
def _variables(**values: str | None) -> Iterator[None]:
    """Set variables for the length of a block. None removes one."""
    from unittest import mock  # It brings in asyncio.

    with mock.patch.dict("os.environ") as environment:
        for key, value in values.items():
            environment.pop(key, None)
            if value is not None:
                environment[key] = value
        yield


@scope
def _blocking_wait() -> Iterator[None]:
    with _variables(TORCH_NCCL_BLOCKING_WAIT="1", TORCH_NCCL_ASYNC_ERROR_HANDLING=None):
        yield


with_nccl_blocking_wait = _blocking_wait()
"""Makes the NCCL groups that a test creates wait for each operation, and raise its error."""


@factory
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
                    with _variables(TORCH_DISTRIBUTED_DEBUG=level):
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
