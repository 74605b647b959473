"""Each output has the dtype that is declared, that a torch reference gives, or that is usual."""

from collections.abc import Iterator

import torch

from devtest.devices.registry import type_of
from devtest.opcheck.checks.interface import CallResult, Check
from devtest.opcheck.findings import CheckFailure
from devtest.opcheck.inputs.derived import Variation
from devtest.opcheck.reference import is_placeholder
from devtest.tensors.dtype_sets import dtype_name

_ADVICE = "If that is intended, declare it with out_dtype=."


class OutputDtypes(Check):
    name = "output dtype"

    def applies(self, result: CallResult) -> bool:
        if self.name in result.builder.disabled:
            return False
        if not result.derived.mixed_dtype:
            return True
        # Kernels often ignore the dtype of a weight. Operands of one shape must be promoted.
        data, slots = result.call.argument_data, result.derived.sample.unstructured_floats
        if result.op.mutates or result.op.scratch:
            return False
        return result.op.torch_reference is not None and len({data[s].shape for s in slots}) == 1

    def run(self, result: CallResult) -> str | None:
        op, derived = result.op, result.derived
        if op.is_factory:
            self._check_factory(result)
        was_judged = False
        if result.is_sample or Variation.ARGUMENTS in derived.variations:
            for index, dtype, source in _expected_dtypes(result):
                was_judged, y = True, result.outputs[index]
                if y.dtype is not dtype and not is_placeholder(y):
                    text = f"Output {index} is {dtype_name(y.dtype)}, but {source}"
                    raise CheckFailure(self.name, text, only_once=[self.name])
        elif not derived.rank_change:
            self._compare_with_sample(result)
        return self.name if was_judged else None

    def _compare_with_sample(self, result: CallResult) -> None:
        usual = [y.dtype for y in result.derived.sample.outputs]
        if len(usual) != len(result.outputs):
            return
        for index, (y, dtype) in enumerate(zip(result.outputs, usual, strict=True)):
            if y.dtype is not dtype:
                text = f"Output {index} is {y.dtype} here, but {dtype} on the sample."
                raise CheckFailure(self.name, text, options={"out_dtype": usual})

    def _check_factory(self, result: CallResult) -> None:
        asked = dict(zip(result.call.names, result.call.leaves, strict=True))
        dtype, device = asked.get("dtype"), asked.get("device")
        for y in result.run.outputs:
            if dtype not in (None, y.dtype) or (device and type_of(device) != y.device.type):
                raise CheckFailure(self.name, f"It gives {y.dtype} on {y.device}.")


def _keeps_float64(result: CallResult, index: int) -> bool:
    """Return whether an output is float64 when the inputs are."""
    try:
        return result.op.run(result.op.widened(result.call)).outputs[index].dtype is torch.float64
    except Exception:
        return False


def _expected_dtypes(result: CallResult) -> Iterator[tuple[int, torch.dtype, str]]:
    """Yield the index of an output, the dtype that it must have, and the reason."""
    op, outputs = result.op, result.outputs
    declared = dict(enumerate(op.out_dtypes))
    if len(op.out_dtypes) == 1 and len(outputs) > 1:
        floating = [index for index, y in enumerate(outputs) if y.is_floating_point()]
        declared = dict.fromkeys(floating[:1] or [0], op.out_dtypes[0])
    native = result.oracle.in_same_dtypes or []
    inputs = [dtype for dtype in result.call.tensor_dtypes() if dtype.is_floating_point]
    narrowest = min(inputs, key=lambda dtype: dtype.itemsize, default=None)
    named = [leaf for leaf in result.call.leaves if type(leaf) is torch.dtype]
    for index, y in enumerate(outputs):
        if dtype := declared.get(index):
            yield index, dtype, f"out_dtype declares {dtype_name(dtype)}."
        elif index < len(native):
            if not is_placeholder(other := native[index]):
                yield index, other.dtype, f"the reference's is {dtype_name(other.dtype)}. {_ADVICE}"
        elif op.is_torchs_own or y.dtype in named or not narrowest:
            continue
        elif op.is_own_reference:
            is_narrow = y.is_floating_point() and y.itemsize < 4 <= narrowest.itemsize
            if is_narrow and _keeps_float64(result, index):
                yield index, narrowest, f"it is float64 for float64 inputs. {_ADVICE}"
        elif y.is_floating_point():
            is_narrower = y.itemsize < narrowest.itemsize
            reason = f"every floating input is at least as wide as {dtype_name(narrowest)}."
            yield index, narrowest if is_narrower else y.dtype, f"{reason} {_ADVICE}"
