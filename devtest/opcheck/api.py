"""``check_op``, and the set-up of a search that it shares with ``OpSuite``."""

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
from devtest.opcheck.findings import CheckKind, OpCheckError, OpReportBuilder, Report
from devtest.opcheck.known_failures import KnownFailures
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.samples import Samples, collect_calls, infer_behaviour, seed_samples
from devtest.opcheck.search import InputSearch, SearchConfig
from devtest.opinfo.info import Function
from devtest.opinfo.torch_adapter import as_opinfo
from devtest.tensors.dtype_sets import dtype_name
from devtest.torch_names.decorators import freeze_rng_state, tf32_off

__unittest = __tracebackhide__ = True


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
    """Search for inputs on which an operator is wrong, starting from a few ordinary samples.

    It derives inputs with other sizes, memory layouts, values and arguments. On each it checks the
    values, the derivatives, the use of memory, and the fake kernel of any custom operator. A
    failing input is shrunk, and reported with code that reproduces it.

    Args:
        op: A function, a module, an ``autograd.Function``, a ``torch.library`` operator, or an
            ``OpInfo``, which supplies its own samples, dtypes, reference and domain.
        samples: A list of tuples of positional arguments or of ``SampleInput`` objects, or a
            function of ``(device, dtype)`` that returns one. Sizes that are equal in a sample may
            be changed together, so give unrelated dims different sizes.
        ref: The same function on NumPy arrays, with floats widened to float64. It must raise on
            invalid input, and may return None for an output that it does not know. Without it, the
            reference is the result of ``op`` itself on contiguous float64 tensors.
        dtypes: The dtypes that ``op`` must support. By default a list of samples is used as it is,
            and a function is called with float32, float16 and bfloat16, of which ``op`` may refuse
            some.
        device: The device that is passed to a ``samples`` function. The tensors of a list are moved
            to it, unless it is the default.
        valid: A function of the arguments, with their tensors on the CPU, that returns whether they
            are in the operator's domain. No other derived input is passed to ``op``.
        mutates: The names of the arguments that ``op`` is meant to write to. Their new values count
            as outputs. They are inferred from a schema, from a name such as ``out`` or ``add_``,
            and for an operator that returns nothing.
        derivatives: How many derivatives to check: 0, 1 or 2.
        depth: How far to search. 0 checks only the samples. 2 and more derive more inputs than 1,
            and much larger ones.
        seconds: The time after which no more inputs are derived. The default is 60 times ``depth``.
        slack: A factor on the allowed rounding error, for a kernel that approximates on purpose.

    Returns:
        A ``Report`` of what was checked, and of what was not and why.

    Raises:
        OpCheckError: If there is a finding, or if every output was empty or NaN. It is an
            ``AssertionError``, and its ``report`` holds the findings.
        UsageError: If there are no samples, ``ref`` fails on one, ``valid`` accepts none, or ``op``
            draws random numbers.

    Example:
        This sum ignores the elements after the last full block of eight. The samples do not show
        that, but a derived input does:

        >>> import torch
        >>> from devtest import OpCheckError, check_op
        >>> def row_sum(x):
        ...     return x[..., : x.shape[-1] // 8 * 8].sum(-1)
        >>> samples = [(torch.arange(64.0).view(4, 16),), (torch.arange(96.0).view(3, 32),)]
        >>> try:
        ...     check_op(row_sum, samples, ref=lambda x: x.sum(-1))
        ... except OpCheckError as error:
        ...     (finding,) = error.report.findings
        >>> finding.cause
        'sample 0 in float32, with other sizes'
        >>> finding.input
        'x float32 (1, 1)'
    """
    if derivatives not in (0, 1, 2) or not (isinstance(depth, int) and depth >= 0 and slack > 0):
        raise UsageError(
            "check_op needs `derivatives` to be 0, 1 or 2, `depth` to be an int of at least 0, "
            f"and `slack` to be positive. They are {derivatives!r}, {depth!r} and {slack!r}."
        )
    if hasattr(op, "sample_inputs_func"):
        op = as_opinfo(op)
        samples = op.sample_inputs if samples is None else samples
        dtypes = op.supported_dtypes(device) if dtypes is None else dtypes
    tested = OpUnderTest.of(op, ref, valid)
    written = {*tested.mutates, *([mutates] if isinstance(mutates, str) else mutates)}
    tested = dataclasses.replace(tested, mutates=written)
    is_partly_differentiable = tested.verify or tested.gradcheck_wrapper
    config = SearchConfig(
        depth=depth,
        slack=slack,
        seed=settings.run_config().seed,
        seconds=60.0 * max(depth, 1) if seconds is None else seconds,
        orders=range(1 if is_partly_differentiable else derivatives + 1),
    )
    report = run_search(tested, samples, dtypes, str(device), config)
    if not (report.checked[CheckKind.VALUES] or report.checked[CheckKind.SECOND_CALL]):
        report.not_checked["anything"] = "every output was empty or NaN, so nothing was compared"
        raise OpCheckError(report)
    if is_partly_differentiable and derivatives:
        report.not_checked["derivatives"] = "only part of its result has any. OpSuite checks those"
    if isinstance(op, torch.nn.Module) and any(x.requires_grad for x in op.parameters()):
        report.not_checked["the gradients of its parameters"] = "they are not among its arguments"
    return report


def run_search(
    op: OpUnderTest,
    samples: Samples | None,
    dtypes: Iterable[torch.dtype] | None,
    device: str,
    config: SearchConfig,
    known_failures: KnownFailures | None = None,
) -> Report:
    """Run the search, seeded and with warnings off, and raise ``OpCheckError`` on any finding."""
    builder = OpReportBuilder(Report(op.name))
    with (
        untracked_samples(),
        freeze_rng_state(),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
        tf32_off(),
        torch.inference_mode(False),
        contextlib.ExitStack() as stack,
    ):
        for device_type in active_types():
            stack.enter_context(device_type.recoverable_errors())
        torch.manual_seed(config.seed)
        by_dtype = collect_calls(op, samples, dtypes, device, builder)
        all_calls = [*itertools.chain(*by_dtype.values())]
        if config.depth and not any(map(op.in_domain, all_calls)):
            raise UsageError(
                f"No sample of {op.name} is valid, so no input could be derived. valid() gets the "
                "sample's arguments, tensors included, and must return one bool without raising."
            )
        if 0 not in config.orders:
            op = op.for_derivatives(all_calls)
        op = infer_behaviour(op, by_dtype.get(torch.float64) or next(iter(by_dtype.values())))
        seeds = [list(seed_samples(op, calls, dtype)) for dtype, calls in by_dtype.items()]
        InputSearch(builder, config, known_failures).run(seeds)
    if op.may_alias:
        builder.note_unchecked(CheckKind.ALIASING, "it may return a view of its input")
    if op.ref is None and op.verify is None:
        reason = f"there is none, so its own {dtype_name(op.widest)} result was used"
        builder.note_unchecked("the reference", reason)
    if builder.report.findings:
        raise OpCheckError(builder.report)
    return builder.report
