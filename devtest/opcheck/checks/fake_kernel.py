"""The fake kernel of each custom operator that is called agrees with the real one."""

from typing import Any

import torch

from devtest._compat import torch_tensors
from devtest.opcheck.checks.interface import CallResult, Check
from devtest.opcheck.findings import CheckFailure
from devtest.opcheck.memory import CustomOpCall, significant_strides
from devtest.opcheck.refusals import is_refusal
from devtest.opinfo.calls import summarize_error
from devtest.tensors import tree

_MAX_CALLS = 8


class FakeKernel(Check):
    name = "fake kernel"
    orders = (0, 1)

    def applies(self, result: CallResult) -> bool:
        return not (result.derived.mixed_dtype or self.name in result.builder.disabled)

    def run(self, result: CallResult) -> str | None:
        if not (rerun := result.guarded_rerun):
            return None
        was_judged = False
        for call in rerun.mode.custom_calls[:_MAX_CALLS]:
            try:
                problem = _difference(_fake_outputs(call), tree.leaves(call.result))
            except Exception as error:
                problem = f"raises {summarize_error(error)}"
                if reason := _why_not_checked(call, error):
                    result.builder.note_unchecked(self.name, reason)
                    continue
            if problem:
                text = f"The fake kernel of {call.op} {problem}"
                raise CheckFailure(self.name, text, only_once=[self.name])
            was_judged = True
        return self.name if was_judged else None


def _fake_outputs(call: CustomOpCall) -> list[Any]:
    def empty_like(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    with torch_tensors.shared_fake_mode(), torch.no_grad():
        args, kwargs = tree.map_leaves(empty_like, (call.args, call.kwargs))
        return tree.leaves(call.op(*args, **kwargs))


def _why_not_checked(call: CustomOpCall, error: Exception) -> str | None:
    if torch_tensors.means_no_fake_kernel(error):
        return f"{call.op} has no fake kernel"
    return f"it refuses some inputs: {summarize_error(error)}" if is_refusal(error) else None


def _difference(fakes: list[Any], reals: list[Any]) -> str | None:
    if len(fakes) != len(reals):
        return f"gives {len(fakes)} outputs, but the real kernel gives {len(reals)}."
    for index, (fake, real) in enumerate(zip(fakes, reals, strict=True)):
        if isinstance(real, torch.Tensor) and (difference := _metadata_difference(fake, real)):
            return f"gives output {index} {difference}."
    return None


def _metadata_difference(fake: Any, real: torch.Tensor) -> str | None:
    if not isinstance(fake, torch.Tensor):
        return f"as {type(fake).__name__}, but the real kernel gives a tensor"
    # A size that depends on the data is symbolic, and matches any real size.
    is_static = all(type(size) is int for size in fake.shape)
    sizes = zip(fake.shape, real.shape, strict=False)
    if fake.dim() != real.dim() or any(type(a) is int and a != b for a, b in sizes):
        return f"the shape {fake.shape}, but the real kernel gives {real.shape}"
    if fake.dtype is not real.dtype:
        return f"the dtype {fake.dtype}, but the real kernel gives {real.dtype}"
    if fake.device.type != real.device.type:
        return f"the device {fake.device}, but the real kernel gives {real.device}"
    if is_static and significant_strides(fake) != significant_strides(real):
        return f"the strides {fake.stride()}, but the real kernel gives {real.stride()}"
    return None
