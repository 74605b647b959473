"""Operators and dtypes that only CUDA has, computed by a few calls of the CPU's operators."""

import functools
from typing import Any

import torch
from torch import Tensor

from devtest.sim.dispatch import Function
from devtest.sim.status import NeedsRealGpu
from devtest.tensors.tree import map_leaves, tensor_leaves

aten = torch.ops.aten

# Dtypes that only CUDA has. The call is computed in a wider dtype, and its results are rounded.

_HALVES = (torch.float16, torch.bfloat16)
_WIDER = {
    **dict.fromkeys(_HALVES, torch.float32),
    **dict.fromkeys(
        (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), torch.float64
    ),
    torch.complex32: torch.complex64,
    torch.bool: torch.uint8,
}
_IN_HALF = (
    *("avg_pool3d", "multi_margin_loss", "multilabel_margin_loss", "rrelu_with_noise", "round"),
    *("polygamma", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_fft_r2c"),
)
_GPU_ONLY_DTYPES = {
    **dict.fromkeys(_IN_HALF, _HALVES),
    **dict.fromkeys(("abs", "trace"), (torch.bool,)),
    "histc": (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
"""From ``dtypesIfCUDA`` in torch's ``op_db``. Every operator is also allowed complex32."""


def has_gpu_only_dtype(op_name: str, args: list[Any]) -> bool:
    """Return whether a call that the CPU has refused has a dtype that CUDA's kernel takes."""
    name = op_name.removesuffix("_").removesuffix("_forward").removesuffix("_backward")
    dtypes = (torch.complex32, *_GPU_ONLY_DTYPES.get(name, ()))
    return any(tensor.dtype in dtypes for tensor in tensor_leaves(args))


PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
_SLOW_PRODUCT_SIZE = 2**12


def is_slow_in_half_precision(args: list[Any]) -> bool:
    """Return whether a product is large and in 16 bits, which most CPUs compute 30 times slower.

    CUDA too accumulates it in float32.
    """
    if (dtype := args[1].dtype) not in _HALVES:
        return False
    tensors = tensor_leaves(args)
    is_large = any(tensor.numel() > _SLOW_PRODUCT_SIZE for tensor in tensors)
    return is_large and all(tensor.dtype is dtype for tensor in tensors)


def call_widened(
    function: Function, args: list[Any], kwargs: dict[str, Any], written: list[Tensor]
) -> Any:
    """Call ``function(args, kwargs)`` in a wider dtype, and round what it returns and writes."""
    dtypes = [tensor.dtype for tensor in tensor_leaves(args)]
    narrow = torch.complex32 if torch.complex32 in dtypes else dtypes[0]
    family = (torch.float16, torch.complex32)
    narrower = {_WIDER[each]: each for each in (family if narrow in family else (narrow,))}
    tensors = (x for x in tensor_leaves((args, kwargs)) if x.dtype in narrower.values())
    wide = {id(x): x.to(_WIDER[x.dtype]) for x in tensors}

    def widen(value: Any) -> Any:
        is_narrow_dtype = isinstance(value, torch.dtype) and value in narrower.values()
        return _WIDER[value] if is_narrow_dtype else wide.get(id(value), value)

    result = function(*map_leaves(widen, (args, kwargs)))
    originals = {}
    for tensor in written:
        if (copy := wide.get(id(tensor))) is not None:
            originals[id(copy)] = tensor.resize_(copy.shape).copy_(copy)

    def round_result(value: Any) -> Any:
        if id(value) in originals or not isinstance(value, Tensor):
            return originals.get(id(value), value)
        return value.to(narrower.get(value.dtype, value.dtype))

    return map_leaves(round_result, result)


# Kernels that run on the CPU aliases

_LONG_ROW = 1024
_SUMMED_IN_FLOAT32 = (
    *("nll_loss_forward", "nll_loss2d_forward"),
    *("native_layer_norm_backward", "embedding_dense_backward"),
)


def _softmax(op: Any, tensor: Tensor, dim: int, half_to_float: bool) -> Any:
    """CUDA rounds once. The CPU's ``log_softmax`` also rounds its sum to 16 bits."""
    if tensor.dtype not in _HALVES:
        return op(tensor, dim, half_to_float)
    result = op(tensor.float(), dim, False)
    return result if half_to_float else result.to(tensor.dtype)


def _sum_in_float32(op: Any, *args: Any) -> Any:
    """Run an operator whose CPU kernel adds in 16 bits, while CUDA's adds in float32."""
    named = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
    dtype, weight = args[0].dtype, named.get("weight")
    if dtype not in _HALVES or (weight is not None and weight.dtype != dtype):
        return op(*args)
    return call_widened(lambda wide, _: op(*wide), list(args), {}, [])


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    """CUDA keeps the statistics in float32."""
    if x.dtype not in _HALVES:
        return aten.native_layer_norm(x, shape, weight, bias, eps)
    weight, bias = (None if each is None else each.float() for each in (weight, bias))
    out, mean, inverse = aten.native_layer_norm(x.float(), shape, weight, bias, eps)
    return out.to(x.dtype), mean, inverse


def _softmax_backward(op: Any, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Any:
    is_log = op is aten._log_softmax_backward_data.default and grad.dtype is torch.float32
    if is_log and grad.ndim and grad.shape[dim] > _LONG_ROW and grad.shape == output.shape:
        # The CPU's kernel adds a row's terms in turn. CUDA's adds them in a tree, as `sum` does.
        total = grad.sum(dim, keepdim=True)
        return output.contiguous().exp().mul_(-total).add_(grad).to(dtype)
    return op(grad, output, dim, grad.dtype).to(dtype)


def _product_as(op: Any, *args: Any, out: Tensor | None = None, **scales: Any) -> Tensor:
    """Compute a matrix product that has an ``out_dtype``, which is its last argument."""
    *tensors, dtype = args
    wide = torch.promote_types(dtype, torch.float32)
    result: Tensor = op(*(tensor.to(wide) for tensor in tensors), **scales).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _scaled_mm(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Multiply float8 matrices that have one scale each, or one for each row and column."""
    shapes = (left_scale.shape, right_scale.shape)
    is_by_row = shapes == ((len(left), 1), (1, right.shape[1]))
    if not (is_by_row or left_scale.numel() == right_scale.numel() == 1):
        raise NeedsRealGpu.for_use_of("aten._scaled_mm with a scale for each block")
    if left.shape[1] % 16:
        raise RuntimeError(
            "Expected trailing dimension of mat1 to be divisible by 16 but got mat1 shape: "
            "({}x{}).".format(*left.shape)
        )
    if right.shape[0] % 16 or right.shape[1] % 16:
        raise RuntimeError("mat2 shape ({}x{}) must be divisible by 16".format(*right.shape))
    if left.stride(1) != 1 or right.stride(0) != 1:
        raise RuntimeError(
            "Only multiplication of row-major and column-major matrices is supported"
        )
    result = left.float() @ right.float() * left_scale * right_scale
    return (result if bias is None else result + bias).to(out_dtype or left.dtype)


def _scaled_mm_v2(*args: Any, **kwargs: Any) -> Any:
    if any(args[4]) or any(args[7]):  # The swizzles of the two scales.
        raise NeedsRealGpu.for_use_of("aten._scaled_mm_v2 with swizzled scales")
    return aten._scaled_mm_v2.default(*args, **kwargs)


def _pack_int4(weight: Tensor, inner_k_tiles: int) -> Tensor:
    """Arrange bytes that hold two weights each into tiles of 8 rows, which can be sliced.

    The shape is CUDA's. The order inside a tile is not, and only ``_int4_mm`` depends on it.
    """
    if weight.dtype is not torch.uint8 or inner_k_tiles not in (2, 4, 8):
        raise RuntimeError("Expected a uint8 weight, and 2, 4 or 8 inner tiles.")
    rows = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 8))
    tiles = rows.view(len(rows) // 8, 8, -1, 8 * inner_k_tiles).transpose(1, 2).contiguous()
    return tiles.view(torch.int32).view(*tiles.shape[:2], 32, inner_k_tiles // 2)


def _int4_mm(inputs: Tensor, packed: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    tiles = packed.contiguous().view(torch.uint8).view(*packed.shape[:2], 8, -1)
    pairs = tiles.transpose(1, 2).flatten(0, 1)
    groups = torch.stack([pairs >> 4, pairs & 15], -1).view(len(pairs), -1, group_size)
    scales, zeros = scales_and_zeros.float().transpose(0, 1).split(1, -1)
    weight = ((groups.float() - 8) * scales + zeros).to(inputs.dtype).flatten(1)
    return torch.mm(inputs.float(), weight.float().T).to(inputs.dtype)


def _fused_dropout(tensor: Tensor, keep: float, generator: Any = None) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(tensor, dtype=torch.uint8).bernoulli_(keep, generator=generator)
    return tensor * mask / keep, mask


# The steps of SyncBatchNorm. Statistics are float32, or float64 for float64.


def _by_channel(values: Tensor | None, like: Tensor, default: float = 0.0) -> Any:
    return default if values is None else values.view(-1, *[1] * (like.ndim - 2))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


def _batch_norm_stats(tensor: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(tensor), _other_dims(tensor), correction=0)
    return mean, (variance + eps).rsqrt()


def _batch_norm_gather_stats(
    tensor: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum(dtype=means.dtype)
    shares = counts.view(-1, 1) / total
    mean = (means * shares).sum(0)
    variances = (inverse_stds**-2 - eps + (means - mean) ** 2).where(shares > 0, 0)
    variance = (variances * shares).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse: Tensor, eps: float
) -> Tensor:
    normalized: Tensor = (x - _by_channel(mean, x)) * _by_channel(inverse, x)
    return (normalized * _by_channel(weight, x, 1) + _by_channel(bias, x)).to(x.dtype)  # type: ignore[no-any-return]


def _batch_norm_backward_reduce(
    grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    total = _widened(grad).sum(_other_dims(x))
    centered = (_widened(grad) * (x - _by_channel(mean, x))).sum(_other_dims(x))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centered, (centered * inverse).to(dtype), total.to(dtype, copy=True)


def _batch_norm_backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centered: Tensor,
    counts: Tensor,
) -> Tensor:
    slope = _by_channel(inverse**2 * centered / counts.sum(), x)
    residual = grad - _by_channel(total / counts.sum(), x) - (x - _by_channel(mean, x)) * slope
    return (residual * _by_channel(inverse, x) * _by_channel(weight, x, 1)).to(x.dtype)  # type: ignore[no-any-return]


def host_kernels() -> dict[Any, Function]:
    """Return, for each operator, the function to call on the CPU aliases of its arguments."""
    kernels: dict[Any, Function] = {
        aten._scaled_mm.default: _scaled_mm,
        aten._scaled_mm_v2.default: _scaled_mm_v2,
        aten._convert_weight_to_int4pack.default: _pack_int4,
        aten._weight_int4pack_mm.default: _int4_mm,
        aten.native_layer_norm.default: _layer_norm,
        aten._fused_dropout.default: _fused_dropout,
        aten._linalg_svd.default: lambda *args, driver=None: aten._linalg_svd(*args),
        aten._masked_scale.default: lambda tensor, mask, scale: tensor * mask * scale,
        aten.batch_norm_stats.default: _batch_norm_stats,
        aten.batch_norm_gather_stats_with_counts.default: _batch_norm_gather_stats,
        aten.batch_norm_elemt.default: _batch_norm_elemt,
        aten.batch_norm_backward_reduce.default: _batch_norm_backward_reduce,
        aten.batch_norm_backward_elemt.default: _batch_norm_backward_elemt,
    }
    for op in (aten._softmax.default, aten._log_softmax.default):
        kernels[op] = functools.partial(_softmax, op)
    for op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        kernels[op] = functools.partial(_softmax_backward, op)
    for name in _SUMMED_IN_FLOAT32:
        op = getattr(aten, name).default
        kernels[op] = functools.partial(_sum_in_float32, op)
    for product in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
        for op in (product.dtype, product.dtype_out):
            kernels[op] = functools.partial(_product_as, product.default)
    return kernels


# Kernels that call other operators on the device, so that autograd differentiates them


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result is a workspace. It is empty, since the fused backward is not used."""
    gates = _add_bias(from_input, input_bias) + _add_bias(from_hidden, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _add_bias(from_input, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _add_bias(from_hidden, hidden_bias).chunk(3, dim=1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), hidden.new_empty(0)


def _add_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, *args: Any, **options: Any
) -> Tensor:
    """Take the ``math`` path. torch would ask the driver which fused kernel to use."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, but got query.dtype: "
            f"{query.dtype} key.dtype: {key.dtype} and value.dtype: {value.dtype} instead."
        )
    backends = torch.backends.cuda
    has_general_kernel = backends.math_sdp_enabled() or backends.mem_efficient_sdp_enabled()
    if not (has_general_kernel or query.dtype in _HALVES):
        raise RuntimeError("No available kernel. Aborting execution.")
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(query, key, value, mask, *args, **options)[0]  # type: ignore[no-any-return]


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Any:
    dims, wide = list(range(-len(shape), 0)), _widened(x)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    inverse = ((wide * wide).mean(dims, keepdim=True) + eps).rsqrt()
    return (wide * inverse if weight is None else wide * inverse * weight).to(x.dtype), inverse


def _recurrent(op: Any, *args: Any) -> Any:
    """Run an RNN. Every CUDA build uses cuDNN, which keeps nothing for backward in eval mode."""

    def refuse(gradients: object) -> None:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    results = op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)
    is_training = args[[argument.name for argument in op._schema.arguments].index("train")]
    if torch.backends.cudnn.enabled and not is_training:
        for node in {result.grad_fn for result in results} - {None}:
            node.register_prehook(refuse)
    return results


def composite_kernels() -> dict[Any, Function]:
    """Return the fused operators that torch's own composite ones call on any device but the CPU."""
    return {
        aten._thnn_fused_lstm_cell.default: _lstm_cell,
        aten._thnn_fused_gru_cell.default: _gru_cell,
    }


def cuda_composite_kernels() -> dict[Any, Function]:
    """Return those that torch calls only on a device of the type CUDA."""
    recurrent = (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)
    overloads = [overload for op in recurrent for overload in (op.input, op.data)]
    names = ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss")
    library_tests = [getattr(aten, name) for name in names if hasattr(aten, name)]
    return {
        **{op: functools.partial(_recurrent, op) for op in overloads},
        aten.scaled_dot_product_attention.default: _attention,
        aten._fused_rms_norm.default: _rms_norm,
        **{op: lambda *args: False for each in library_tests for op in (each.default, each.Tensor)},
    }
