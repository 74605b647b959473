"""``TensorTracker``: comparing two runs of several steps without letting their errors add up."""

from collections.abc import Mapping
from typing import Any

import torch

__unittest = __tracebackhide__ = True


class TensorTracker:
    """A queue of the tensors of one run, with which those of another run are compared in order.

    Args:
        assert_eq_kwargs: The keywords for ``assertEqual``.
    """

    def __init__(self, assert_eq_kwargs: Mapping[str, Any] | None = None) -> None:
        self.assert_eq_kwargs = assert_eq_kwargs or {}
        self.tensors: list[torch.Tensor] = []

    def add(self, tensor: torch.Tensor) -> None:
        """Keep a copy of a tensor of the first run.

        Args:
            tensor: The tensor.
        """
        self.tensors.append(tensor.detach().clone())

    def pop_check_set(
        self,
        tensor_to_set: torch.Tensor,
        testcase: Any,
        override_assert_eq_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Compare a tensor with the oldest copy, and then give it exactly the copy's values.

        Args:
            tensor_to_set: The tensor of the second run.
            testcase: The running test.
            override_assert_eq_kwargs: Keywords for ``assertEqual``, in place of the usual ones.
        """
        testcase.assertTrue(self.tensors, "no tensors to pop")
        expected, override = self.tensors.pop(0), override_assert_eq_kwargs
        options = self.assert_eq_kwargs if override is None else override
        testcase.assertEqual(tensor_to_set, expected, **options)
        tensor_to_set.detach().copy_(expected)

    def all_popped(self) -> bool:
        """Return whether every copy has been compared."""
        return not self.tensors
