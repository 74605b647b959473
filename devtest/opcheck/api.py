"""``check_op``: its arguments, and its verdict."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from devtest.errors import OpCheckWarning, UsageError
from devtest.opcheck import evidence
from devtest.opcheck.adapters import adapt
from devtest.opcheck.findings import Finding, OpCheckError, Report
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.samples import Samples
from devtest.opcheck.search import Search, SearchConfig
from devtest.opinfo.info import Function
from devtest.opinfo.torch_adapter import as_opinfo
from devtest.sim.triton import hooks as triton_hooks
from devtest.tensors.dtype_sets import checked_dtypes

__unittest = __tracebackhide__ = True

Known = str | Callable[[Finding], object]


def check_op(
    op: Any,
    samples: Samples | None = None,
    *,
    torch_ref: Function | None = None,
    ref: Function | None = None,
    dtypes: Iterable[torch.dtype] | None = None,
    device: str | torch.device = "cpu",
    valid: Function | None = None,
    mutates: Collection[str] = (),
    scratch: Collection[str] = (),
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    derivatives: int | None = None,
    known: Known | Iterable[Known] = (),
    depth: int | None = None,
    seconds: float | None = None,
    slack: float = 1.0,
) -> Report:
    """Search for inputs on which an operator is wrong, starting from a few ordinary samples.

    It derives inputs with other sizes, memory layouts, values and arguments. On each it checks the
    values, the derivatives, the use of memory, and the fake kernel of any custom operator. A
    failing input is shrunk, and reported with code that reproduces it. The inputs depend only on
    the run's seed, and not on the speed of the machine.

    Args:
        op: A function, a module, an ``autograd.Function``, a ``torch.library`` operator, or an
            ``OpInfo``, which supplies its own samples, dtypes, reference and domain.
        samples: A list of tuples of positional arguments or of ``SampleInput`` objects, or a
            function of ``(device, dtype)`` that returns one. Sizes that are equal in a sample may
            be changed together, so give unrelated dims different sizes.
        torch_ref: The same function or module in plain torch. It gives the true values and
            gradients in float64, and the dtypes of the outputs. It must raise on invalid input.
        ref: In place of ``torch_ref``, the same function on NumPy arrays, with floats widened to
            float64. It may return None for an output that it does not know. With neither, the
            reference is the result of ``op`` itself on contiguous float64 tensors.
        dtypes: The dtypes that ``op`` must support. By default a list of samples is used as it is,
            and a function is called with float32, float16 and bfloat16, of which ``op`` may refuse
            some.
        device: The device that is passed to a ``samples`` function. The tensors of a list are moved
            to it, unless it is the default.
        valid: A function of the arguments, with their tensors on the CPU, that returns whether they
            are in the operator's domain. No other derived input is passed to ``op``, and ``op``
            must not raise on any sizes or values that it accepts.
        mutates: The names of the arguments that ``op`` is meant to write to. Their new values count
            as outputs. They are inferred from a schema, from a name such as ``out`` or ``add_``,
            and for an operator that returns nothing.
        scratch: The names of the arguments whose contents ``op`` or its backward may destroy.
            ``"grad_output"`` names the backward's own arguments.
        out_dtype: The dtype of the first floating output, or a list with a dtype or None for each
            output. It is needed if that is not the dtype that the reference implies.
        derivatives: How many derivatives ``op`` must have: 0, 1 or 2. By default, up to two are
            checked if it has them.
        known: The findings to accept, so that the search goes on. Each is a finding's ``key``, the
            name of a check, or a function that takes a ``Finding``.
        depth: How far to search. 0 checks only the samples, and the default is 1. 2 and more derive
            more inputs than 1, and much larger ones.
        seconds: A time limit. A search that reaches it has not checked what was asked, and fails.
        slack: A factor on the allowed rounding error, for a kernel that approximates on purpose.

    Returns:
        A ``Report`` of what was checked, and of what was not and why. If a check that applies has
        judged nothing, there is also an ``OpCheckWarning``.

    Raises:
        OpCheckError: If there is a finding, if nothing could be compared, or if a dtype, a
            derivative or a depth that was asked for could not be checked. It is an
            ``AssertionError``, and its ``report`` holds the findings.
        UsageError: If there are no samples, the reference fails on one, ``valid`` accepts none, or
            ``op`` draws random numbers and has no ``torch_ref``.

    Example:
        This sum ignores the elements after the last full block of eight. The samples do not show
        that, but a derived input does:

        >>> import torch
        >>> from devtest import OpCheckError, check_op
        >>> def row_sum(x):
        ...     return x[..., : x.shape[-1] // 8 * 8].sum(-1)
        >>> samples = [(torch.arange(64.0).view(4, 16),), (torch.arange(96.0).view(3, 32),)]
        >>> try:
        ...     check_op(row_sum, samples, torch_ref=lambda x: x.sum(-1))
        ... except OpCheckError as error:
        ...     (finding,) = error.report.findings
        >>> finding.cause
        'sample 0 in float32, with other sizes'
        >>> finding.input
        'x float32 (1, 1)'
    """
    _require_valid_options(derivatives, depth, slack)
    if ref is not None and torch_ref is not None:
        raise UsageError("check_op was given both `ref` and `torch_ref`. Keep one of them.")
    triton_hooks.extend_interpreter()
    asked_dtypes = dtypes = None if dtypes is None else tuple(checked_dtypes(dtypes, "check_op"))
    options: dict[str, Any] = {"ref": ref, "torch_ref": torch_ref}
    if is_opinfo := hasattr(op, "sample_inputs_func"):
        op = as_opinfo(op)
        samples = op.sample_inputs if samples is None else samples
        dtypes = op.supported_dtypes(device) if dtypes is None else dtypes
    tested = _with_contracts(adapt(op, ref, valid, torch_ref), mutates, scratch, out_dtype)
    is_partly_differentiable = tested.verify or tested.gradcheck_wrapper
    last_order = 2 if derivatives is None else derivatives
    rules = [known] if isinstance(known, str) or callable(known) else list(known)
    config = SearchConfig(
        1 if depth is None else depth,
        slack,
        math.inf if seconds is None else seconds,
        range(1 if is_partly_differentiable else last_order + 1),
        requires_second_derivative=derivatives == 2,
        is_accepted=lambda finding: any(_matches(rule, finding) for rule in rules),
        reference_names=[name for name, value in options.items() if value is not None],
        is_opinfo=is_opinfo,
    )
    search = Search(tested.replace(dtypes=dtypes), config)
    report, builder = search.run(samples, dtypes, str(device)), search.builder
    if is_partly_differentiable and last_order:
        builder.note_unchecked("derivatives", "only part of its result has any: use OpSuite")
    for rule in rules:
        if not any(_matches(rule, finding) for finding in report.accepted):
            reason = "it did not occur, so remove it from `known` if the bug is fixed"
            builder.note_unchecked(
                f"the known finding {getattr(rule, '__name__', rule)!r}", reason, warns=True
            )
    evidence.weigh(builder, search.samples, evidence.Request(asked_dtypes, derivatives, depth))
    if report.unmet:
        raise OpCheckError(report)
    if text := evidence.warning_text(builder):
        warnings.warn(text, OpCheckWarning, stacklevel=2)
    return report


def _require_valid_options(derivatives: object, depth: object, slack: float) -> None:
    has_depth = depth is None or (isinstance(depth, int) and depth >= 0)
    if derivatives not in (None, 0, 1, 2) or not (has_depth and slack > 0):
        raise UsageError(
            "check_op needs `derivatives` to be 0, 1 or 2, `depth` to be an int of at least 0, "
            f"and `slack` to be positive. They are {derivatives!r}, {depth!r} and {slack!r}."
        )


def _with_contracts(
    op: OpUnderTest, mutates: Collection[str], scratch: Collection[str], out_dtype: Any
) -> OpUnderTest:
    mutates, scratch = ({each} if isinstance(each, str) else {*each} for each in (mutates, scratch))
    if both := sorted(mutates & scratch):
        raise UsageError(
            f"{both} is in both `mutates` and `scratch`. Keep it in `mutates` if its new contents "
            "are a result, and otherwise in `scratch`."
        )
    out_dtypes = out_dtype if isinstance(out_dtype, list | tuple) else [out_dtype]
    if not all(each is None or isinstance(each, torch.dtype) for each in out_dtypes):
        raise UsageError(f"out_dtype is {out_dtype!r}. Give a torch dtype, or a list of them.")
    return op.replace(mutates={*op.mutates, *mutates}, scratch=scratch, out_dtypes=out_dtypes)


def _matches(rule: Known, finding: Finding) -> bool:
    if callable(rule):
        return bool(rule(finding))
    return " ".join(rule.split()).casefold() in (finding.key.casefold(), finding.check)
