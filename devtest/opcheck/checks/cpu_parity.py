"""On a sample, each output of torch's own operator has the CPU's dtype, format and aliasing."""

import torch

from devtest.opcheck.checks.interface import CallResult, Check
from devtest.opcheck.findings import VALUE_CHECKS, CheckFailure
from devtest.opcheck.memory import significant_strides


class CpuParity(Check):
    name = VALUE_CHECKS[0]

    def applies(self, result: CallResult) -> bool:
        return result.is_sample and not result.derived.order and result.op.is_verified_on_cpu

    def run(self, result: CallResult) -> None:
        call, run = result.call, result.run
        if not (cpu_call := call.on_cpu()):
            return
        try:
            cpu_run = result.op.run(cpu_call)
        except RuntimeError:
            return
        has_memory_format = any(type(leaf) is torch.memory_format for leaf in call.leaves)
        for index, (y, cpu) in enumerate(zip(run.outputs, cpu_run.outputs, strict=False)):
            is_device_copy = y.device.type == "cpu" or cpu.device.type != "cpu"
            if y.dtype is not cpu.dtype:
                difference = f"is {y.dtype}, but {cpu.dtype}"
            elif has_memory_format and significant_strides(y) != significant_strides(cpu):
                difference = f"has strides {y.stride()}, but {cpu.stride()}"
            elif not is_device_copy and run.aliases_input(y) != cpu_run.aliases_input(cpu):
                here, there = ("view", "copy") if run.aliases_input(y) else ("copy", "view")
                difference = f"is a {here} of an input, but a {there}"
            else:
                continue
            raise CheckFailure(self.name, f"Output {index} {difference} on the CPU.")
