"""``TestGradients``, a base class whose helpers run ``gradcheck`` on an operator's samples."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from devtest._base import settings
from devtest.core.testcase import TestCase
from devtest.devices.registry import type_of
from devtest.errors import UsageError
from devtest.numerics.gradient_checks import gradcheck, gradgradcheck
from devtest.tensors.tree import map_leaves, tensor_leaves

__unittest = __tracebackhide__ = True

Variant = Callable[..., Any]

_FORWARD_OVER_REVERSE = {
    "check_fwd_over_rev": True,
    "check_rev_over_rev": False,
    "check_batched_grad": False,
    "check_undefined_grad": False,
}
_SECOND_ORDER = {"bwgrad_bwgrad": {}, "fwgrad_bwgrad": _FORWARD_OVER_REVERSE}


class TestGradients(TestCase):
    """A base for tests of an ``OpInfo``'s derivatives. It has helpers, and no tests of its own.

    For a new suite, ``OpSuite`` checks more.

    Args:
        methodName: The name of the test method, as in unittest. The runner supplies it.
    """

    exact_dtype = True

    def _skip_helper(self, op: Any, device: str, dtype: torch.dtype) -> None:
        """Skip the test unless the operator is differentiable in this dtype."""
        if dtype not in op.supported_backward_dtypes(type_of(device)):
            self.skipTest(f"{op.name} has no backward pass in {dtype}")
        if not (op.supports_autograd or op.supports_forward_ad):
            self.skipTest(f"{op.name} is not differentiable")

    def _get_safe_inplace(self, inplace_variant: Variant) -> Variant:
        """Return a function that changes a copy of its input, since a leaf must not be changed."""

        @functools.wraps(inplace_variant)
        def on_a_copy(input: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            return inplace_variant(input.clone(), *args, **kwargs)

        return on_a_copy

    def _grad_test_helper(
        self, device: str, dtype: torch.dtype, op: Any, variant: Variant | None, **modes: Any
    ) -> None:
        """Check the first derivative. ``modes`` are the keywords of ``_check_helper``."""
        self._check_helper(device, dtype, op, variant, "gradcheck", **modes)

    def _check_helper(
        self,
        device: str,
        dtype: torch.dtype,
        op: Any,
        variant: Variant | None,
        check: str,
        *,
        check_forward_ad: bool = False,
        check_backward_ad: bool = True,
        check_batched_grad: bool | None = None,
        check_batched_forward_grad: bool = False,
    ) -> None:
        """Check the derivatives of ``variant`` on each sample of ``op``.

        ``check`` is ``"gradcheck"`` for the first derivative, to which the keywords apply. For the
        second, it is ``"bwgrad_bwgrad"`` or, in forward mode, ``"fwgrad_bwgrad"``.
        """
        if check == "gradcheck":
            run = functools.partial(
                gradcheck,
                check_forward_ad=check_forward_ad,
                check_backward_ad=check_backward_ad,
                check_batched_forward_grad=check_batched_forward_grad,
                check_batched_grad=(
                    op.check_batched_grad if check_batched_grad is None else check_batched_grad
                ),
            )
            checks = [run]
        elif check in _SECOND_ORDER and not check_forward_ad:
            options = {"check_batched_grad": op.check_batched_gradgrad, **_SECOND_ORDER[check]}
            run = functools.partial(gradgradcheck, **options)
            checks = [functools.partial(run, gen_non_contig_grad_outputs=x) for x in (False, True)]
        else:
            raise UsageError(
                f"_check_helper cannot run {check!r} with check_forward_ad={check_forward_ad}.\n"
                "Pass 'gradcheck', or 'bwgrad_bwgrad' or 'fwgrad_bwgrad' without check_forward_ad."
            )
        if variant is None:
            self.skipTest(f"{op.name} does not have this variant")
        if not op.supports_dtype(dtype, type_of(device)):
            self.skipTest(f"{op.name} does not support {dtype}")
        is_inplace = getattr(variant, "__wrapped__", variant) is op.get_inplace()
        for sample in _samples(op, device, dtype):
            if not (is_inplace and sample.broadcasts_input):
                self._check_sample(op, variant, sample, checks)

    def _check_sample(self, op: Any, variant: Variant, sample: Any, checks: list[Any]) -> None:
        arguments = (sample.input, *sample.args), sample.kwargs
        variables = tuple(filter(_is_variable, tensor_leaves(arguments)))
        if any(each.grad is not None for each in variables):
            self.fail("A tensor already has a gradient. Give each SampleInput tensors of its own.")

        def function(*values: torch.Tensor) -> Any:
            rest = iter(values)
            args, kwargs = map_leaves(lambda x: next(rest) if _is_variable(x) else x, arguments)
            output = op.gradcheck_wrapper(variant, *args, **kwargs)
            process = sample.output_process_fn_grad
            return process(output) if process else output

        options = {"nondet_tol": op.gradcheck_nondet_tol, "fast_mode": op.gradcheck_fast_mode}
        for check in checks:
            self.assertTrue(check(function, variables, check_grad_dtypes=True, **options))


def _is_variable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _samples(op: Any, device: str, dtype: torch.dtype) -> Any:
    return op.sample_inputs(
        device,
        dtype,
        requires_grad=True,
        include_conjugated_inputs=op.test_conjugated_samples and dtype.is_complex,
        small_inputs_only=settings.env_flag("PYTORCH_TEST_WITH_SLOW_GRADCHECK"),
    )
