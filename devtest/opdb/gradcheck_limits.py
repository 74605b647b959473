"""What ``torch.autograd.gradcheck`` cannot check, for tests that run it over the database.

``OpSuite`` has its own checks of derivatives, and reads none of this.
"""

import unittest
from typing import Any

from devtest.opinfo.info import OpInfo
from devtest.opinfo.skips import DecorateInfo
from devtest.tensors.dtype_sets import complex_types

# Under vmap, forward mode fails for these. For most, the cause is a view of a conjugate view.
_FAIL_UNDER_VMAP = """
    H T __getitem__ __rmatmul__ alias_copy as_strided as_strided.partial_views as_strided_scatter
    atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to cartesian_prod chunk
    column_stack combinations conj cumulative_trapezoid diagflat diagonal diff dsplit dstack einsum
    expand expand_as flatten gradient hsplit imag inner linalg.diagonal linalg.matrix_norm
    linalg.matrix_power linalg.multi_dot linalg.pinv.singular linalg.tensorinv linalg.tensorsolve
    linalg.vander mH mT matmul meshgrid.list_of_tensors meshgrid.variadic_tensors movedim narrow
    nn.functional.linear nn.functional.pad.circular norm.nuc outer permute ravel real
    repeat_interleave reshape reshape_as select slice split split.list_args split_with_sizes t
    take_along_dim tensor_split tensordot transpose trapezoid trapz unbind unflatten unfold
    unsqueeze view view_as vsplit vstack
"""
_NO_BATCHED_TANGENTS = _FAIL_UNDER_VMAP.split() + [
    f"nn.functional.{name}{rank}d"
    for name in ("conv", "conv_transpose", "max_pool", "adaptive_max_pool", "fractional_max_pool")
    for rank in (1, 2, 3)
]

_FORWARD, _INPLACE = "test_forward_mode_AD", "test_inplace_forward_mode_AD"
_OVER_BACKWARD = "test_fn_fwgrad_bwgrad"
_BOTH = _FORWARD, _OVER_BACKWARD


def _skips(reason: str, *tests: str, **conditions: Any) -> list[DecorateInfo]:
    skip = unittest.skip(reason)
    return [DecorateInfo(skip, "TestFwdGradients", test, **conditions) for test in tests]


_ROUNDED = _skips("finite differences vanish in the rounding of the result", *_BOTH)
_ZERO = _skips("torch defines the derivative of a random draw to be zero", *_BOTH)
_WRONG = _skips("torch's forward derivative is wrong", *_BOTH)
_OTHER_ERROR = _skips("torch lacks the derivative, but raises another error", *_BOTH)

# The tests of PyTorch's test_ops_fwd_gradients.py that no device can pass.
_SKIPS = {
    **dict.fromkeys(["bfloat16", "half", "float", "chalf", "cfloat"], _ROUNDED),
    **dict.fromkeys(["normal", "normal.number_mean"], _ZERO),
    "cholesky_inverse": _WRONG,
    "triangular_solve": _WRONG,
    "scatter_reduce.prod": _skips("torch's forward derivative is wrong", *_BOTH, _INPLACE),
    "nn.functional.linear_cross_entropy.chunked": _OTHER_ERROR,
    "nn.functional.linear_cross_entropy.chunked_none": _OTHER_ERROR,
    "sparse.sampled_addmm": _OTHER_ERROR,
    "masked_scatter": _skips("the tangent of the gradient has the wrong shape", _OVER_BACKWARD),
    "linalg.norm.subgradients_at_zero": _skips("the gradient jumps at zero", _OVER_BACKWARD),
    "nn.functional.rrelu": _skips("the in-place form has no forward derivative", _INPLACE),
    "abs": _skips("the in-place form takes no complex input", _INPLACE, dtypes=complex_types()),
}


def declare_gradcheck_limits(op: OpInfo) -> None:
    """Turn off the batched checks, and skip PyTorch's own tests, that an entry cannot pass."""
    if op.full_name in _NO_BATCHED_TANGENTS or op.is_random:  # vmap refuses to draw numbers.
        op.check_batched_forward_grad = op.check_inplace_batched_forward_grad = False
    rules = _SKIPS.get(op.full_name, ())
    op.skips, op.decorators = (*op.skips, *rules), (*op.decorators, *rules)
