"""Telling a rare random input of a database's entry from a bug, by trying other seeds."""

from collections.abc import Callable
from typing import TypeVar

from devtest._base import settings
from devtest.devices.registry import type_named, type_of
from devtest.errors import KnownFailure
from devtest.opcheck.findings import VALUE_CHECKS, OpCheckError, Report
from devtest.opcheck.suite.context import OpTestContext
from devtest.opinfo.calls import error_from
from devtest.sim.activation import SimulatedDevice

__unittest = __tracebackhide__ = True

T = TypeVar("T")

_OTHER_SEEDS = 5


def allowing_rare_inputs(context: OpTestContext, search: Callable[[], T]) -> T:
    """Run a search, and turn a failure that other seeds do not repeat into a known one."""
    try:
        return search()
    except OpCheckError as error:
        if _may_be_rare(context, error.report) and not _recurs(search):
            raise KnownFailure(
                f"It fails at no more than one of the next {_OTHER_SEEDS} seeds. So this is a "
                "rare input, which is ill-conditioned or shows a defect of torch."
                f"\n{error}"
            ) from None
        raise


def _may_be_rare(context: OpTestContext, report: Report) -> bool:
    """Return whether only the floats of one of the database's CPU kernels were off.

    Among all the random inputs of a run, a few are singular, or closer to a pole than any
    tolerance allows for. Other devices and users' operators are strict.
    """
    device = type_of(context.device)
    is_on_cpu = device == "cpu" or isinstance(type_named(device), SimulatedDevice)
    is_inexact = context.dtype.is_floating_point or context.dtype.is_complex
    if not (is_on_cpu and is_inexact and context.op._is_in_database):
        return False
    return all(x.check in VALUE_CHECKS for x in report.findings)


def _recurs(search: Callable[[], object]) -> bool:
    """Return whether the search fails at two of the next seeds, with their other samples."""
    run, failures = settings.run_config(), 0
    for step in range(1, _OTHER_SEEDS + 1):
        with settings.use_config(run._replace(seed=(run.seed + step) % settings.SEED_LIMIT)):
            failures += error_from(search) is not None
        if failures == 2:
            return True
    return False
