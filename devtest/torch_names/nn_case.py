"""``NNTestCase``, and checks that apply to any module."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from devtest.core.testcase import TestCase
from devtest.tensors.tree import tensor_leaves
from devtest.torch_names.decorators import freeze_rng_state

__unittest = __tracebackhide__ = True

_STEP = 1e-6
_JACOBIAN_TOLERANCE = 1e-5


class NNTestCase(TestCase):
    """A ``TestCase`` that can check the Jacobian of a module.

    A subclass that calls ``check_jacobian`` says how a module is run, by overriding ``_forward``,
    ``_backward``, ``_get_parameters`` and ``_zero_grad_parameters``. Others need not.

    Args:
        methodName: The name of the test method, as in unittest. The runner supplies it.
    """

    def _forward(self, module: Any, input: Any) -> torch.Tensor:
        """Return the module's output for a tensor, or for a tuple of tensors."""
        raise self._not_overridden("_forward")

    def _backward(
        self, module: Any, input: Any, output: Any, grad_output: Any, create_graph: bool = False
    ) -> Any:
        """Run the backward pass, keeping the graph, and return the gradient of each input."""
        raise self._not_overridden("_backward")

    def _get_parameters(self, module: Any) -> tuple[list[Any], list[Any]]:
        """Return the module's parameters, and their gradients."""
        raise self._not_overridden("_get_parameters")

    def _zero_grad_parameters(self, module: Any) -> None:
        """Clear the gradients of the module's parameters."""
        raise self._not_overridden("_zero_grad_parameters")

    def _not_overridden(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} must override {name} of NNTestCase.")

    def _zero_grad_input(self, input: Any) -> None:
        """Fill the gradient of each tensor in ``input`` with zeros."""
        for tensor in tensor_leaves(input):
            if tensor.requires_grad and tensor.grad is not None:
                tensor.grad.detach_().zero_()

    def check_jacobian(self, module: Any, input: Any, jacobian_input: bool = True) -> None:
        """Assert that the backward pass agrees with finite differences to within 1e-5.

        Every entry of the Jacobian is checked, so use small tensors, in float64.

        Args:
            module: The module. The derivatives by its parameters are checked.
            input: A tensor or a tuple of tensors, for ``_forward``.
            jacobian_input: Whether to check the derivatives by the inputs too.
        """
        inputs = tensor_leaves(input) if jacobian_input else []
        parameters = self._get_parameters(module)[0]
        variables = [*inputs, *parameters]
        names = [f"input {i}" for i in range(len(inputs))]
        names += [f"parameter {i}" for i in range(len(parameters))]
        output = self._forward(module, input)
        rows = [self._gradients(module, input, output, i, inputs) for i in range(output.numel())]
        for position, (name, variable) in enumerate(zip(names, variables, strict=True)):
            if rows and variable.numel():
                self.assertEqual(
                    torch.stack([row[position] for row in rows]),
                    _finite_differences(lambda: self._forward(module, input), variable),
                    f"The backward pass differs from finite differences for {name}. An index is "
                    "(element of the output, element of that tensor).",
                    atol=_JACOBIAN_TOLERANCE,
                    rtol=0,
                    equal_nan=False,
                )

    def _gradients(
        self, module: Any, input: Any, output: Any, element: int, inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Return the flat gradients of one output element, by ``inputs`` and each parameter."""
        grad_output = output.new_zeros(output.shape)
        grad_output.view(-1)[element] = 1
        if self._get_parameters(module)[0]:
            self._zero_grad_parameters(module)
        self._zero_grad_input(input)
        of_inputs = self._backward(module, input, output, grad_output)
        parameters, of_parameters = self._get_parameters(module)
        gradients = tensor_leaves(of_inputs) if inputs else []
        if len(gradients) != len(inputs):
            self.fail(f"_backward returned {len(gradients)} gradients for {len(inputs)} inputs.")
        for parameter, gradient in zip(parameters, of_parameters, strict=True):
            gradients.append(torch.zeros_like(parameter) if gradient is None else gradient)
        return list(map(_flat_copy, gradients))


def _flat_copy(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float64)
    return tensor.detach().to_dense().to("cpu", dtype, copy=True).reshape(-1)


def _finite_differences(run: Callable[[], torch.Tensor], variable: torch.Tensor) -> torch.Tensor:
    """Return the Jacobian of ``run()`` by ``variable``, with a column for each of its elements."""
    data, columns = variable.data, []
    for index in np.ndindex(data.shape):
        before, ends = data[index].clone(), []
        for step in (_STEP, -_STEP):
            data[index] = before + step
            ends.append(_flat_copy(run()))
        data[index] = before
        columns.append((ends[0] - ends[1]) / (2 * _STEP))
    return torch.stack(columns, dim=1)


def _test_module_empty_input(
    test_case: TestCase,
    module: nn.Module,
    inp: torch.Tensor,
    check_size: bool = True,
    inference: bool = False,
) -> None:
    """Assert that a module accepts an input without elements, and that all gradients are zero.

    Args:
        test_case: The running test.
        module: The module to call.
        inp: The input. It is made to require grad, except for inference.
        check_size: Whether the output must have the input's size.
        inference: Whether to leave out the backward pass.
    """
    output = module(inp if inference else inp.requires_grad_())
    if check_size:
        test_case.assertEqual(output.size(), inp.size())
    if inference:
        return
    output.backward(torch.rand_like(output))
    for name, tensor in (*module.named_parameters(), ("the input", inp)):
        if tensor.requires_grad:
            test_case.assertEqual(tensor.grad, torch.zeros_like(tensor), f"The gradient of {name}.")


def _test_bfloat16_ops(
    test_case: TestCase,
    op: nn.Module,
    device: str | torch.device,
    inp_dims: Sequence[int] = (),
    prec: float = 1e-2,
    scale_factor: float | None = None,
) -> None:
    """Assert that a module's output and input gradient in bfloat16 are close to those in float32.

    Args:
        test_case: The running test.
        op: A module in float32. It is converted to bfloat16 in place.
        device: The device of the input.
        inp_dims: The shape of the input, which is drawn from the normal distribution.
        prec: Both the absolute and the relative tolerance.
        scale_factor: If given, the input is uniform up to this, and exact in bfloat16.
    """
    wide = torch.randn(inp_dims, dtype=torch.float32, device=device)
    if scale_factor is not None:
        wide = torch.rand(inp_dims, dtype=torch.bfloat16, device=device).mul(scale_factor).float()
    narrow = wide.bfloat16().requires_grad_()
    expected = op(wide.requires_grad_())
    grad_output = torch.randn_like(expected)
    expected.backward(grad_output)
    actual = op.bfloat16()(narrow)
    actual.backward(grad_output.bfloat16())
    test_case.assertEqual(
        {"output": expected, "gradient": wide.grad},
        {"output": actual, "gradient": narrow.grad},
        atol=prec,
        rtol=prec,
        exact_dtype=False,
    )


def single_batch_reference_fn(input: Any, parameters: object, module: nn.Module) -> torch.Tensor:
    """Return what a module should give for an input without a batch dimension.

    That is its output for a batch of one. The random number generators are restored.

    Args:
        input: A tensor, or a sequence of them.
        parameters: Not used.
        module: The module to call.
    """
    with freeze_rng_state():
        output: torch.Tensor = module(*(x.unsqueeze(0) for x in tensor_leaves(input)))
    return output.squeeze(0)
