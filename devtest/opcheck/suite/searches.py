"""The search of ``check_op``, in parts that each make one test of ``OpSuite``."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import SkipTest

from devtest._base import settings
from devtest.opcheck.adapters import adapt
from devtest.opcheck.findings import VALUE_CHECKS, OpCheckError, Report
from devtest.opcheck.inputs.derived import Variation
from devtest.opcheck.search import Search, SearchConfig
from devtest.opcheck.suite import declarations
from devtest.opcheck.suite.context import OpTestContext
from devtest.opcheck.suite.rare_inputs import allowing_rare_inputs
from devtest.opinfo.dtype_support import PROBED_DTYPES
from devtest.opinfo.ops_decorator import preferred_dtype
from devtest.opinfo.sample_input import SampleInput

__unittest = __tracebackhide__ = True

_SampleMaker = Callable[..., Iterator[SampleInput]]
"""Takes a device and a dtype, as ``OpInfo.sample_inputs`` does."""

_WHY_NOT_COMPARED = "since each was empty or NaN, or had neither a `ref` nor a more precise dtype"


class SuiteSearch:
    """The search for one operator in one dtype. A check that compares nothing is skipped."""

    def __init__(self, context: OpTestContext, depth: int, slack: float) -> None:
        self.context, dtype = context, context.dtype
        config = functools.partial(
            SearchConfig,
            depth,
            slack,
            requires_second_derivative=True,
            is_expected=context.is_known_defect,
        )
        # The dtypes usually share one kernel template, so one of them gets most of the budget.
        if depth > 1 or dtype is preferred_dtype(context.op, context.device):
            self.config = config(sweep_fraction=0.15)
        else:
            # Sums of 16-bit floats go wrong only when they are long, so those get a longer sweep.
            fraction = 0.05 if dtype.is_floating_point and dtype.itemsize <= 2 else 0.015
            offset = PROBED_DTYPES.index(dtype) if dtype in PROBED_DTYPES else 0
            self.config = config(is_thorough=False, sweep_fraction=fraction, sample_offset=offset)

    def check_given(self, make: _SampleMaker) -> None:
        """Check the results of these inputs as they are."""
        report = self._run(make, depth=0)
        if not report.checked[VALUE_CHECKS[0]]:
            self._skip(f"no result could be compared, {_WHY_NOT_COMPARED}", report)

    def check_derived(self, variation: Variation) -> None:
        """Check the results of the inputs that one variation derives from the samples."""
        if not self.config.depth:
            raise SkipTest("depth is 0, so no input is derived")
        make = self.context.op.sample_inputs
        report = self._run(make, variations=[variation], includes_samples=False)
        if not report.inputs:
            self._skip(f"no input with other {variation} could be derived and run", report)
        if not report.checked[VALUE_CHECKS[0]]:
            reason = f"no result for other {variation} could be compared, {_WHY_NOT_COMPARED}"
            self._skip(reason, report)

    def check_derivative(self, order: int) -> None:
        """Check the first or second derivative, on the samples and on derived inputs."""
        op = self.context.op
        make = functools.partial(op.sample_inputs, requires_grad=True)
        # In another layout, the same random numbers fall on other elements.
        depth = 0 if op.is_random else self.config.depth
        report = self._run(make, derivative_orders=[order], depth=depth)
        declarations.require_derivative(op, self._usable(make), order, self.context.device)
        if not report.checked[VALUE_CHECKS[order]]:
            self._skip("no derivative could be compared", report)

    def _usable(self, make: _SampleMaker) -> list[SampleInput]:
        context = self.context
        if usable := list(context.supported(make(context.device, context.dtype))):
            return usable
        number = settings.run_config().sample
        wanted = "samples" if number is None else f"sample {number}"
        raise SkipTest(f"{self.context.op.full_name} has no {wanted}")

    def _run(self, make: _SampleMaker, **changes: Any) -> Report:
        search = functools.partial(self._search, make, dataclasses.replace(self.config, **changes))
        try:
            is_strict = self.config.depth != 1
            return search() if is_strict else allowing_rare_inputs(self.context, search)
        except OpCheckError as error:
            if number := settings.run_config().sample:
                error.add_note(f"Only sample {number} was run. The report above calls it sample 0.")
            raise

    def _search(self, make: _SampleMaker, config: SearchConfig) -> Report:
        context, samples = self.context, self._usable(make)
        dtypes = context.op.supported_dtypes(context.device)
        search = Search(adapt(context.op).replace(dtypes=dtypes), config)
        return search.run(lambda *_: samples, [context.dtype], context.device)

    def _skip(self, reason: str, report: Report) -> NoReturn:
        details = [f"{what}: {why}" for what, why in report.not_checked.items()]
        raise SkipTest("; ".join([f"{report.name}: {reason}", *details]))
