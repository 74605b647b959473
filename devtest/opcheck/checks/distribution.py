"""A random operator's outputs have the distribution of its reference's."""

import re

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.numerics.error_models import relative_tolerance
from devtest.opcheck import randomness, work
from devtest.opcheck.checks.interface import CallResult, Check, OpCrash, all_same
from devtest.opcheck.findings import CheckFailure
from devtest.opcheck.reference import as_array

_SEED_NAME = re.compile(r"(\w+_)?seed")
_DRAWS_PER_INPUT = 8
_ELEMENTS_PER_SAMPLE = 2**15
_MAX_DRAWS = 256
_MAX_DERIVED_ELEMENTS = 2**14
_MAX_COMPARED_ELEMENTS = 2**13


class Distribution(Check):
    name = "distribution"

    def applies(self, result: CallResult) -> bool:
        if result.op.is_random:
            return result.is_sample and not result.op.is_torchs_own
        return result.is_random and result.op.torch_reference is not None

    def run(self, result: CallResult) -> str | None:
        if result.op.is_random:
            return self._require_variation(result)
        count = sum(y.numel() for y in result.outputs)
        is_chosen = result.is_chosen_for_reruns or result.derived.values
        is_affordable = result.is_sample or (is_chosen and count <= _MAX_DERIVED_ELEMENTS)
        if not (count and is_affordable and result.call.is_finite()):
            return None
        draws = _DRAWS_PER_INPUT
        if result.is_sample:
            draws = min(max(_ELEMENTS_PER_SAMPLE // count // 2 * 2, 2 * draws), _MAX_DRAWS)
        result.builder.work += draws * (work.PER_CALL // 2 + count)
        # A few draws can differ by chance, so a difference must show again in many more.
        more = max(2 * draws, 128)
        if self._compare(result, draws) and (difference := self._compare(result, more)):
            raise CheckFailure(self.name, difference)
        return self.name

    def _compare(self, result: CallResult, count: int) -> str | None:
        """Describe how the outputs of ``count`` calls differ from the reference's, if they do."""
        op, call = result.op, result.call
        seeds = [s for s in call.scalar_slots() if _SEED_NAME.fullmatch(call.names[s])]
        actual: list[list[Array]] = []
        expected = []
        for _ in range(count):
            seeded = call.with_leaves({slot: int(torch.randint(2**31 - 1, ())) for slot in seeds})
            expected.append([x if x is None else _cropped(x) for x in op.expected(seeded)])
            try:
                actual.append([_cropped(as_array(y)) for y in op.run(seeded).outputs])
            except Exception as error:
                raise OpCrash(error, result) from None
        for index, y in enumerate(result.outputs[: len(expected[0])]):
            own, others = [each[index] for each in actual], [each[index] for each in expected]
            if (
                others[0] is None
                or len({np.asarray(each).shape for each in others}) > 1
                or y.is_complex()
            ):
                continue
            if any(each.shape != others[0].shape for each in own):
                return (
                    f"Output {index} has shape {own[0].shape}, and should have {others[0].shape}."
                )
            rtol = max(result.tolerance.rtol, relative_tolerance(y.dtype, 0))
            stacks = np.array(own, np.float64), np.array(others, np.float64)
            if text := randomness.find_difference(*stacks, rtol):
                return f"Output {index} has the wrong distribution. {text}"
        return None

    def _require_variation(self, result: CallResult) -> str | None:
        """A property such as "zero, or else the scaled input" also holds if nothing is random."""
        op, sample = result.op.replace(is_random=False), result.derived.sample
        if result.derived.sample.number != 0 or not any(y.numel() > 1 for y in result.outputs):
            return None
        for call in sample.calls_of_dtype:
            first = op.run(call).outputs
            if not all(all_same(first, op.run(call).outputs) for _ in range(16)):
                return self.name
        text = (
            "It is declared to be random, but gives the same result in every call on each sample."
        )
        raise CheckFailure(self.name, text)


def _cropped(values: Array) -> Array:
    """Return the start and the end of each long dim, so that many draws fit in memory."""
    while values.size > _MAX_COMPARED_ELEMENTS and (size := max(values.shape)) > 4:
        ends = np.r_[: size // 4, size - size // 4 : size]
        values = values.take(ends, values.shape.index(size))
    return values
