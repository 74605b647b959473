"""Holding another way of calling an operator to the plain call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import SkipTest

import numpy as np
import torch
from torch.utils import _pytree as pytree

from devtest.compare.comparison import Rules, compare
from devtest.compare.handlers import BY_VALUE
from devtest.compare.tolerance import EXACT
from devtest.compare.wording import describe
from devtest.core.global_state import set_rng_seed
from devtest.core.testcase import TestCase
from devtest.numerics.error_models import relative_tolerance, root_mean_square
from devtest.opcheck.backward import cotangents_for
from devtest.opcheck.excuses import Excuses
from devtest.opcheck.oracle import refusals
from devtest.opcheck.subject import as_array
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.tree import map_leaves
from devtest.torch_names.randomness import freeze_rng_state

__unittest = __tracebackhide__ = True

_IDENTICAL = Rules(handlers=BY_VALUE, given=EXACT)


class Outcome(NamedTuple):
    """All that one call did."""

    output: Any
    arguments: list[torch.Tensor]
    """The tensors that it was given, as it left them."""
    gradients: tuple[torch.Tensor, ...]
    originals: list[torch.Tensor | None]
    """The same tensors before the call, with None for one that is meant to be overwritten."""


def change_in(now: torch.Tensor, before: torch.Tensor) -> str | None:
    """Describe how a tensor has changed, if it has. No tolerance of the test applies."""
    comparison = compare(now, before, _IDENTICAL)
    return describe(comparison) if comparison.total else None


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def outcome_of(function: Function, sample: SampleInput) -> Outcome:
    """Call a function on a copy of the sample, under the run's seed, and differentiate it."""
    given = (sample.input, *sample.args), sample.kwargs
    args, kwargs = map_leaves(copied, given)
    variables = [x for x in tensors_in(given) if x.requires_grad]
    with freeze_rng_state():
        set_rng_seed()
        output = function(*args, **kwargs)
    picked = tensors_in(sample.output_process_fn_grad(output)) if variables else []
    gradients: tuple[torch.Tensor, ...] = ()
    if roots := [y for y in picked if y.requires_grad]:
        cotangents = cotangents_for(roots, torch.Generator().manual_seed(0))
        seeds = [each.values.to(each.device) for each in cotangents]
        gradients = torch.autograd.grad(roots, variables, seeds, materialize_grads=True)
    return Outcome(output, tensors_in((args, kwargs)), gradients, [*tensors_in(given)])


def copied(leaf: Any) -> Any:
    """Copy a tensor with its strides. The copy may be written to, and passes its gradient on."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.layout is not torch.strided or leaf.is_nested or 0 in leaf.stride():
        return leaf.clone()
    return leaf.new_empty_strided(leaf.shape, leaf.stride()).copy_(leaf)


class Agreement:
    """Compares calls with the plain one, and knows whether any comparison meant something."""

    def __init__(
        self, case: TestCase, op: OpInfo, device: str, dtype: torch.dtype, excuses: Excuses
    ) -> None:
        self.op, self.device, self.dtype = op, device, dtype
        self._case, self._excuses = case, excuses
        self._has_compared = self._has_judged = False

    def samples(self, grad: bool = True) -> Iterator[SampleInput]:
        """Yield the samples, which require grad if that is wanted and the operator has one."""
        op, device, dtype = self.op, self.device, self.dtype
        grad = grad and dtype in op.supported_backward_dtypes(device)
        return self._excuses.supported(op.sample_inputs(device, dtype, requires_grad=grad))

    def each(self, check: Callable[[SampleInput], None], grad: bool = True) -> None:
        """Check every sample, and go on after a failure that is a known defect."""
        for sample in self.samples(grad):
            try:
                check(sample)
            except Exception as error:
                if not self._excuses.cover_error(error, sample):
                    raise

    @contextlib.contextmanager
    def blaming(self, what: str, advice: str = "") -> Iterator[None]:
        """Make a failure of an error in a call that ought to work, since the plain one did."""
        try:
            yield
        except Exception as error:
            text = f"{what} raises {refusals.summary(error)}\nThe plain call works. {advice}"
            raise AssertionError(text.strip()) from error

    def hold(self, what: str, actual: Outcome, expected: Outcome) -> None:
        """Assert that two calls gave, left behind and passed back the same."""
        for part in ("output", "arguments", "gradients"):
            x, y = getattr(actual, part), getattr(expected, part)
            heading = f"{what} and the plain call of {self.op.full_name} differ in their {part}."
            try:
                self._case.assertEqual(x, y, functools.partial("{}\n{}".format, heading))
            except AssertionError:
                if not _differ_by_rounding(x, y):
                    raise
        self._hold_unchanged(what, actual, expected)
        results = expected.arguments if expected.output is None else expected.output
        self._has_compared = True
        self._has_judged |= any(map(_is_telling, pytree.tree_leaves(results)))

    def _hold_unchanged(self, what: str, actual: Outcome, expected: Outcome) -> None:
        """No tolerance excuses a change in an argument that the plain call leaves alone."""
        versions = zip(actual.arguments, expected.arguments, expected.originals, strict=True)
        for x, y, before in versions:
            if before is not None and (change := change_in(x, before)) and not change_in(y, before):
                raise AssertionError(
                    f"{what} changes an argument that the plain call of {self.op.full_name} "
                    f"leaves alone.\n{change}"
                )

    def conclude(self, otherwise: str) -> None:
        """Skip unless something was judged. ``otherwise`` says why nothing may have been tried."""
        if not self._has_judged:
            reason = "every output is empty or NaN" if self._has_compared else otherwise
            raise SkipTest(f"{self.op.full_name}: {reason}")


def _differ_by_rounding(actual: Any, expected: Any) -> bool:
    """In 16 bits, one more rounding on the way is large beside an element that has cancelled."""

    def is_near(x: Any, y: Any) -> bool:
        if not (torch.is_tensor(x) and torch.is_tensor(y)):
            return False
        if (x.shape, x.dtype, x.device) != (y.shape, y.dtype, y.device):
            return False
        unit = relative_tolerance(y.dtype, 0) if y.itemsize == 2 else 0
        got, wanted = as_array(x), as_array(y)
        if not unit:
            return np.array_equal(got, wanted, equal_nan=True)
        return np.allclose(got, wanted, unit, unit * root_mean_square(wanted), equal_nan=True)

    first, second = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    return len(first) == len(second) and all(map(is_near, first, second))


def _is_telling(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return not leaf.is_meta and not leaf.detach().to_dense().isnan().all()
    return leaf is not None and bool(leaf == leaf)
