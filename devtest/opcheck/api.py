"""``check_op``."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from devtest._base import settings
from devtest._base.running_test import untracked_samples
from devtest.devices.registry import active_types
from devtest.errors import UsageError
from devtest.opcheck import survey
from devtest.opcheck.findings import Check, Ledger, OpCheckError, Report
from devtest.opcheck.known_failures import Excuses
from devtest.opcheck.operator import Function, OpUnderTest
from devtest.opcheck.samples import Samples, gather
from devtest.opcheck.scope import Scope
from devtest.opcheck.search import Search
from devtest.opinfo.torch_adapter import as_opinfo
from devtest.tensors.dtype_sets import dtype_name
from devtest.torch_names.scoped_settings import freeze_rng_state, tf32_off

__unittest = __tracebackhide__ = True

_JUDGING = (Check.VALUES, Check.SECOND_CALL)


def check_op(
    op: Any,
    samples: Samples | None = None,
    *,
    ref: Function | None = None,
    dtypes: Iterable[torch.dtype] | None = None,
    device: str | torch.device = "cpu",
    valid: Function | None = None,
    mutates: Collection[str] = (),
    derivatives: int = 2,
    depth: int = 1,
    seconds: float | None = None,
    slack: float = 1.0,
) -> Report:
    """Derive awkward inputs from a few samples, check ``op`` on them, and raise on any fault.

    Args:
        op: A function, an ``autograd.Function``, a ``torch.library`` operator or an ``OpInfo``.
        samples: A function of ``(device, dtype)`` that gives tuples of positional arguments or
            ``SampleInput``s, or a list of them. An ``OpInfo`` brings its own.
        ref: The same function on NumPy arrays, which get floats as float64. It must raise on
            invalid input. Without it, ``op``'s own float64 result stands in.
        dtypes: Those that ``op`` must support. By default a list of samples is taken as it is, and
            a function is tried with float32, float16 and bfloat16.
        valid: Says, given the arguments with their tensors, whether an input lies in the domain.
        mutates: The names of the arguments that ``op`` is meant to write to.
        derivatives: How many to check: 0, 1 or 2.
        depth: 0 checks only the samples. 2 and more derive more inputs, and far longer ones.
        seconds: When to stop deriving; 60 times ``depth`` by default.
        slack: A factor on the allowed rounding error, for a kernel that approximates on purpose.

    Returns:
        A ``Report`` of what was checked, and of what was not and why.

    Raises:
        OpCheckError: An ``AssertionError`` with the findings, or because nothing could be judged.
    """
    if derivatives not in (0, 1, 2) or not (isinstance(depth, int) and depth >= 0 and slack > 0):
        raise UsageError(
            "check_op takes derivatives of 0, 1 or 2, a depth from 0, and slack above 0."
        )
    if hasattr(op, "sample_inputs_func"):
        op = as_opinfo(op)
        samples = op.sample_inputs if samples is None else samples
        dtypes = op.supported_dtypes(device) if dtypes is None else dtypes
    subject = OpUnderTest.of(op, ref, valid)
    written = {*subject.mutates, *([mutates] if isinstance(mutates, str) else mutates)}
    subject = dataclasses.replace(subject, mutates=written)
    scope = Scope(
        depth=depth,
        seconds=60.0 * max(depth, 1) if seconds is None else seconds,
        orders=set(range(1 if subject.verify or subject.wrapper else derivatives + 1)),
        slack=slack,
        seed=settings.run_config().seed,
    )
    with untracked_samples():
        report = investigate(subject, samples, dtypes, str(device), scope)
    if not report.findings and not any(report.checked[check] for check in _JUDGING):
        report.not_checked["anything"] = "every output was empty or NaN, so nothing was judged"
        raise OpCheckError(report)
    if (subject.verify or subject.wrapper) and derivatives:
        report.not_checked["derivatives"] = "only a part of it has any, which OpSuite checks"
    if isinstance(op, torch.nn.Module) and any(x.requires_grad for x in op.parameters()):
        report.not_checked["the gradients of its parameters"] = "they are not among its arguments"
    return report


def investigate(
    subject: OpUnderTest,
    samples: Samples | None,
    dtypes: Iterable[torch.dtype] | None,
    device: str,
    scope: Scope,
    excuses: Excuses | None = None,
) -> Report:
    """Run the search in a quiet, repeatable setting, and raise if it finds anything."""
    ledger = Ledger(Report(subject.name))
    with (
        freeze_rng_state(),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
        tf32_off(),
        torch.inference_mode(False),
        contextlib.ExitStack() as stack,
    ):
        for device_type in active_types():
            stack.enter_context(device_type.recoverable_errors())
        torch.manual_seed(scope.seed)
        by_dtype = gather(subject, samples, dtypes, device, ledger)
        calls = [*itertools.chain(*by_dtype.values())]
        if scope.depth:
            survey.require_valid(subject, calls)
        if 0 not in scope.orders:
            subject = subject.for_derivatives(calls)
        subject = survey.learn(
            subject, by_dtype.get(torch.float64) or next(iter(by_dtype.values()))
        )
        bases = [list(survey.bases_of(subject, calls, dtype)) for dtype, calls in by_dtype.items()]
        Search(ledger, scope, excuses).run(bases)
    if subject.may_alias:
        ledger.leave_out(Check.ALIASING, "it may return a view of its input")
    if subject.ref is None and subject.verify is None:
        reason = f"there is none, so its own {dtype_name(subject.widest)} result stood in"
        ledger.leave_out("the reference", reason)
    if ledger.report.findings:
        raise OpCheckError(ledger.report)
    return ledger.report
