"""Calls that the CPU accepts and CUDA refuses, and calls that make the host wait for a GPU.

The dtypes are the differences between ``dtypes`` and ``dtypesIfCUDA`` in torch's ``op_db``. The
nondeterministic operators are those in the documentation of ``torch.use_deterministic_algorithms``
for which torch's CUDA library still has the alert. The sizes are checked in
``aten/src/ATen/native/cuda/Blas.cpp`` and ``SpectralOps.cpp``.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from devtest.sim import dispatch
from devtest.sim.dispatch import simulator

Arguments = dict[str, Any]
Check = Callable[[Arguments], None]

CPU_ONLY = {
    *("_add_relu", "_add_relu_", "_spdiags", "from_file", "to_mkldnn", "histogram"),
    *("_histogramdd_bin_edges", "_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors"),
    *("_convert_weight_to_int4pack_for_cpu", "_weight_int4pack_mm_for_cpu", "slow_conv3d_forward"),
    *("_dyn_quant_pack_4bit_weight", "_dyn_quant_matmul_4bit", "_upsample_lanczos2d_aa"),
    *("mkldnn_rnn_layer", "_scaled_dot_product_flash_attention_for_cpu"),
}
"""The operators that have no CUDA kernel in ``native_functions.yaml``."""

_INTEGERS = {
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
}
_HALVES = {torch.float16: "Half", torch.bfloat16: "BFloat16"}
_BYTE = {torch.uint8: "Byte"}

_MISSING_DTYPES: dict[str, tuple[str, dict[torch.dtype, str]]] = {
    **dict.fromkeys(("mm", "addmm", "addbmm", "_addmm_activation"), ("addmm_cuda", _INTEGERS)),
    **dict.fromkeys(("bmm", "baddbmm"), ("baddbmm_cuda", _INTEGERS)),
    **dict.fromkeys(("mv", "addmv"), ("addmv_impl_cuda", _INTEGERS)),
    **dict.fromkeys(("dot", "vdot"), ("dot", _INTEGERS)),
    **dict.fromkeys(("convolution", "_convolution"), ("slow_conv2d_cuda", _INTEGERS)),
    "avg_pool2d": ("avg_pool2d_out_cuda_frame", _INTEGERS),
    "avg_pool3d": ("avg_pool3d_out_cuda", _INTEGERS),
    "max_pool2d_with_indices": ("max_pool2d_with_indices_out_cuda_frame", _INTEGERS),
    "max_pool3d_with_indices": ("max_pool3d_with_indices_out_frame", _INTEGERS),
    "upsample_bilinear2d": ("upsample_bilinear2d_out_frame", _BYTE),
    "upsample_bicubic2d": ("upsample_bicubic2d_out_frame", _BYTE),
    "_upsample_bilinear2d_aa": ("upsample_bilinear2d_out_frame", _BYTE),
    "_upsample_bicubic2d_aa": ("upsample_bilinear2d_out_frame", _BYTE),
    "igamma": ("igamma_cuda", _HALVES),
    "igammac": ("igammac_cuda", _HALVES),
    "histc": ("histc", _HALVES),
}
"""For each operator, the name of its CUDA kernel and the dtypes that only its CPU kernel takes."""

_NONDETERMINISTIC = {
    "avg_pool3d_backward": "avg_pool3d_backward_cuda",
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_cuda",
    "adaptive_max_pool2d_backward": "adaptive_max_pool2d_backward_cuda",
    "fractional_max_pool2d_backward": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d_backward": "fractional_max_pool3d_backward_cuda",
    "upsample_linear1d_backward": "upsample_linear1d_backward_out_cuda",
    "upsample_bilinear2d_backward": "upsample_bilinear2d_backward_out_cuda",
    "upsample_bicubic2d_backward": "upsample_bicubic2d_backward_out_cuda",
    "upsample_trilinear3d_backward": "upsample_trilinear3d_backward_out_cuda",
    "_upsample_bilinear2d_aa_backward": "upsample_bilinear2d_aa_backward_out_cuda",
    "_upsample_bicubic2d_aa_backward": "upsample_bicubic2d_aa_backward_out_cuda",
    "scatter_reduce": "scatter_reduce_cuda_prod_",
    "scatter_reduce_": "scatter_reduce_cuda_prod_",
    "reflection_pad1d_backward": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d_backward": "reflection_pad3d_backward_out_cuda",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
    "grid_sampler_3d_backward": "grid_sampler_3d_backward_cuda",
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "_embedding_bag_dense_backward": "embedding_bag_backward_cuda_max",
    "nll_loss2d_forward": "nll_loss2d_forward_out_cuda_template",
    "put_": "put_",
    "histc": "_histc_cuda with floating point input",
    "bincount": "_bincount_cuda",
    "median": "median CUDA with indices output",
}
"""For each operator, the name in the alert."""
_NONDETERMINISTIC_ONLY_IF: dict[str, Callable[[Arguments], object]] = {
    "_embedding_bag_dense_backward": lambda arguments: arguments["mode"] == 2,  # "max"
    "nll_loss2d_forward": lambda arguments: arguments["reduction"] != 0,  # "none"
    "put_": lambda arguments: arguments.get("accumulate"),  # The CPU's kernel alerts otherwise.
    **dict.fromkeys(("scatter_reduce", "scatter_reduce_"), lambda args: args["reduce"] == "prod"),
    "histc": lambda arguments: arguments["self"].is_floating_point(),
    "bincount": lambda arguments: arguments.get("weights") is not None,
    "median": lambda arguments: "dim" in arguments,
}


def check_for(op: OpOverload) -> Check | None:
    """Return a function that raises for a call that CUDA refuses, if the operator needs one."""
    name = op.overloadpacket.__name__
    missing, value_check = (
        _MISSING_DTYPES.get(name.removesuffix("_")),
        _VALUE_CHECKS.get(name),
    )
    if not (missing or value_check or name in _NONDETERMINISTIC):
        return None

    def check(arguments: Arguments) -> None:
        if missing:
            _check_dtype(next(iter(arguments.values())), *missing)
        if value_check:
            value_check(arguments)
        if name in _NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled():
            _alert_if_nondeterministic(name, arguments)

    return check


def _check_dtype(tensor: Any, kernel: str, missing: dict[torch.dtype, str]) -> None:
    # CUDA's kernels return early on empty input, before they look at the dtype.
    if isinstance(tensor, Tensor) and tensor.dtype in missing and tensor.numel():
        raise NotImplementedError(f"\"{kernel}\" not implemented for '{missing[tensor.dtype]}'")


def _alert_if_nondeterministic(name: str, arguments: Arguments) -> None:
    if (condition := _NONDETERMINISTIC_ONLY_IF.get(name)) and not condition(arguments):
        return
    alert = f"{_NONDETERMINISTIC[name]} does not have a deterministic implementation, but you set"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(f"{alert} 'torch.use_deterministic_algorithms(True)'.")
    dispatch.warn(f"{alert} 'torch.use_deterministic_algorithms(True, warn_only=True)'.")


def _check_int_mm(arguments: Arguments) -> None:
    left, right = arguments["self"], arguments["mat2"]
    if left.ndim == right.ndim == 2:
        if len(left) <= 16:
            raise RuntimeError(f"self.size(0) needs to be greater than 16, but got {len(left)}")
        for name, size in (("self.size(1)", left.shape[1]), ("mat2.size(1)", right.shape[1])):
            if not size or size % 8:
                raise RuntimeError(
                    f"{name} needs to be greater than 0 and a multiple of 8, but got {size}"
                )


def _check_scaled_mm(arguments: Arguments) -> None:
    if simulator.hardware.capability < (8, 9):
        raise RuntimeError(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or "
            "8.9, or ROCm MI300+. To simulate one, write --simulate cuda:capability=9.0."
        )


def _check_fft(arguments: Arguments) -> None:
    tensor, dims = arguments["self"], arguments["dim"]
    sizes = [tensor.shape[dim] for dim in dims]
    if "last_dim_size" in arguments:
        sizes[-1] = arguments["last_dim_size"]
    if tensor.dtype in (torch.float16, torch.complex32) and any(n & (n - 1) for n in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of {sizes}"
        )


def _check_lstsq(arguments: Arguments) -> None:
    if arguments.get("driver") not in (None, "gels"):
        raise RuntimeError(
            "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA"
        )


_VALUE_CHECKS: dict[str, Check] = {
    "linalg_lstsq": _check_lstsq,
    "_int_mm": _check_int_mm,
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), _check_scaled_mm),
    **dict.fromkeys(("_fft_r2c", "_fft_c2r", "_fft_c2c"), _check_fft),
}


# Operators that make the host wait

_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SOLVERS = ("_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals")  # They read a status.


def synchronization_test(op: OpOverload) -> Callable[[Arguments], bool] | None:
    """Return a function that says whether the host needs a value before a call can return."""
    name = op.overloadpacket.__name__
    if name == "index":
        return lambda arguments: _has_mask(arguments["indices"])
    if name == "_index_put_impl_":  # With one value, torch calls masked_fill_.
        return lambda args: _has_mask(args["indices"]) and args["values"].numel() != 1
    if name == "repeat_interleave":
        return lambda arguments: arguments.get("output_size") is None
    if name in _SOLVERS or not _SYNCHRONIZING_TAGS.isdisjoint(op.tags):
        return lambda arguments: True
    return None


def _has_mask(indices: list[Tensor | None]) -> bool:
    return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices)
