"""What a reference on arrays cannot say, and the same operator on the CPU can."""

import torch

from devtest.opcheck.call import Call
from devtest.opcheck.memory import shares_memory
from devtest.opcheck.operator import OpUnderTest, Run


def difference_from_cpu(subject: OpUnderTest, call: Call, run: Run) -> str | None:
    """Describe an output whose dtype, aliasing or requested memory format is not the CPU's."""
    if not (subject.runs_on_cpu and (moved := call.on_cpu())):
        return None
    try:
        twin = subject.run(moved)
    except RuntimeError:
        return None
    formats = [leaf for leaf in call.leaves if type(leaf) is torch.memory_format]
    for index, (y, other) in enumerate(zip(run.outputs, twin.outputs, strict=False)):
        if y.dtype is not other.dtype:
            return f"Output {index} is {y.dtype}, but {other.dtype} on the CPU."
        if formats and _telling_strides(y) != _telling_strides(other):
            return f"Output {index} has strides {y.stride()}, but {other.stride()} on the CPU."
        has_crossed = y.device.type == "cpu" or other.device.type != "cpu"
        if not has_crossed and (is_view := _is_view(y, run)) != _is_view(other, twin):
            here, there = ("view", "copy") if is_view else ("copy", "view")
            return f"Output {index} is a {here} of an input, but a {there} on the CPU."
    return None


def _telling_strides(tensor: torch.Tensor) -> list[int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True) if tensor.numel() else ()
    return [stride for size, stride in pairs if size > 1]


def _is_view(output: torch.Tensor, run: Run) -> bool:
    return any(shares_memory(output, placed.tensor) for placed in run.inputs.values())
