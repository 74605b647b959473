"""What a sample shows about valid inputs: its sizes, index bounds and distributions of values."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from devtest.opcheck.call import LARGE_CALL, OpCall, real_parts, to_64_bits
from devtest.opcheck.operator import InvalidInput, OpUnderTest

SizePosition = tuple[int, int | None]
"""Where a size occurs: a slot and one of its dims, or a slot and None for an int argument."""

_DIM_NAME = re.compile(r"(^|_)(dims?|ax[ie]s)\d?(\[\d+\])?$")
_SIZE_NAME = re.compile(r"(head|hidden|embed|embedding|model|rotary|rope|out|in|feature)_dim")
_SENTINEL_NAME = re.compile(r"ignore|pad\w*_(id|ind)")
_ROWS_OF_LARGE = 32
_MIN_EVIDENCE = 5
"""Fewer elements than this are too often sorted or distinct by chance."""


@dataclasses.dataclass(frozen=True, eq=False)
class SampleProfile:
    """One sample, and the properties of it that derived inputs must keep."""

    op: OpUnderTest
    call: OpCall
    siblings: Sequence[OpCall]
    """The samples with the same kinds of argument, this one included."""
    outputs: Sequence[torch.Tensor]
    """What the operator returned. It is empty if the operator raised."""

    @cached_property
    def distributions(self) -> dict[int, "ValueDistribution"]:
        """The distribution of each tensor's values, by slot."""
        return {
            slot: ValueDistribution.of(values, [each.data[slot] for each in self.siblings])
            for slot, values in self.call.data.items()
        }

    @cached_property
    def sizes(self) -> dict[SizePosition, int]:
        """The size of every dim, and the value of every int argument that might be a size."""
        found: dict[SizePosition, int] = {}
        for slot, values in self.call.argument_data.items():
            found |= {(slot, dim): size for dim, size in enumerate(values.shape)}
        for slot, leaf in enumerate(self.call.leaves):
            if type(leaf) is int and not (self.is_dim(slot) or slot in self.longest_segments):
                found[slot, None] = leaf
        return found

    @cached_property
    def unread_slots(self) -> list[int]:
        """The floating arguments that it writes to, and whose old values the reference ignores."""
        op, call = self.op, self.call
        if op.is_own_reference or op.is_torchs_own:
            return []
        return [
            slot
            for slot in op.writable_slots(call)
            if call.tensors[slot].is_inexact
            if op.expects_the_same(call, call.with_values({slot: call.data[slot] * 0.5 + 1}))
        ]

    @cached_property
    def offsets(self) -> dict[int, tuple[int, int]]:
        """For each tensor such as ``cu_seqlens``, the slot and the dim that it divides up."""
        data = self.call.argument_data
        dims = sorted(
            ((slot, dim) for slot, x in data.items() for dim in range(x.dim())),
            key=lambda at: at[1],
        )
        found = {}
        for slot in data:
            spanned = (
                at
                for at in dims
                if at[0] != slot and all(_spans(each, slot, *at) for each in self.siblings)
            )
            if not self.call.tensors[slot].is_inexact and (position := next(spanned, None)):
                found[slot] = position
        return found

    @cached_property
    def longest_segments(self) -> dict[int, int]:
        """For each int such as ``max_seqlen``, the slot of the offsets that it belongs to."""

        def is_longest(slot: int, offsets: int) -> bool:
            pairs = [
                (each.leaves[slot], int(each.data[offsets].diff().max())) for each in self.siblings
            ]
            is_named = "max" in self.call.names[slot]
            return all(n == longest or (is_named and n > longest) for n, longest in pairs)

        ints = [slot for slot, leaf in enumerate(self.call.leaves) if type(leaf) is int]
        # With two of each, as for queries and keys, they come in the same order.
        found: dict[int, int] = {}
        for slot in ints:
            fitting = [offsets for offsets in self.offsets if is_longest(slot, offsets)]
            if fitting and not self.is_dim(slot):
                found[slot] = min(fitting, key=lambda offsets: offsets in found.values())
        return found

    @cached_property
    def index_bounds(self) -> dict[int, int]:
        """For each tensor of indices, the size that the reference requires them to stay below."""
        if not self.op.can_reject_inputs:
            return {}
        found = {}
        for slot, arg in self.call.tensors.items():
            values = arg.values
            if (
                arg.is_inexact
                or values.dtype is torch.bool
                or not values.numel()
                or slot in self.offsets
            ):
                continue
            largest, limit = int(values.long().max()), torch.iinfo(values.dtype).max
            sizes = {
                *self.sizes.values(),
                *(size for shape in self.call.shapes() for size in shape),
            }
            for size in sorted(size for size in sizes if largest < size <= limit):
                if not self._accepts_index(slot, size):
                    if self._accepts_index(slot, size - 1):
                        found[slot] = size
                    break
        return found

    @cached_property
    def slots_with_constrained_rows(self) -> list[int]:
        """The floating tensors whose rows must be copied whole, as the corners of boxes must."""
        if self.op.is_torchs_own or not self.op.can_reject_inputs:
            return []
        found, generator = [], torch.Generator().manual_seed(0)
        for slot, x in self.call.argument_data.items():
            if x.is_floating_point() and x.dim() > 1 and 0 < x.numel() < LARGE_CALL:
                draws = (self.distributions[slot].draw(x.shape, generator) for _ in range(3))
                if not all(self.op.accepts(self.call.with_values({slot: y})) for y in draws):
                    found.append(slot)
        return found

    @property
    def sibling_ranks(self) -> set[int]:
        return {call.rank() for call in self.siblings}

    def holds_lengths(self, slot: int) -> bool:
        """Return whether a tensor's elements add up to a dim of another, in every sample."""

        def adds_up(call: OpCall) -> bool:
            total = int(call.data[slot].long().sum())
            return any(total in x.shape for other, x in call.data.items() if other != slot)

        values = self.call.data[slot]
        return values.dim() == 1 and bool(values.min() >= 0) and all(map(adds_up, self.siblings))

    def is_sentinel(self, slot: int) -> bool:
        """Return whether an argument's name says that it is an index to be treated specially."""
        return bool(_SENTINEL_NAME.search(self.call.names[slot]))

    def is_dim(self, slot: int) -> bool:
        """Return whether an argument's name says that it selects a dim."""
        name = self.call.names[slot]
        return bool(_DIM_NAME.search(name)) and not _SIZE_NAME.search(name)

    def _accepts_index(self, slot: int, index: int) -> bool:
        values = self.call.data[slot]
        changed = values.long()
        changed = changed.masked_fill(changed == changed.max(), index).to(values.dtype)
        return self.op.accepts(self.call.with_values({slot: changed}))


@dataclasses.dataclass(frozen=True, eq=False)
class ValueDistribution:
    """The values that one tensor argument has in the samples, from which more can be drawn."""

    dtype: torch.dtype
    pool: torch.Tensor
    """The values of all the samples, flat, in float64 or int64. Complex ones give both parts."""
    is_sorted: bool
    is_distinct: bool
    restore_structure: Callable[[torch.Tensor], torch.Tensor] | None
    """Makes values triangular or normalised, for example, if the sample's values are."""

    @classmethod
    def of(cls, values: torch.Tensor, siblings: Sequence[torch.Tensor]) -> "ValueDistribution":
        wide = [to_64_bits(_first_rows(each)) for each in siblings]
        pool = torch.cat([real_parts(x)[:4096] for x in wide])
        rows = [x for x in wide if x.dim() and x.shape[-1] > 1 and not x.is_complex()]
        is_offsets = not pool.is_floating_point() and all(x.dim() == 1 and x[0] == 0 for x in rows)
        has_evidence = bool(rows) and (is_offsets or sum(map(torch.numel, rows)) >= _MIN_EVIDENCE)
        return cls(
            values.dtype,
            pool,
            is_sorted=has_evidence and values.dtype is not torch.bool and all(map(_ascends, rows)),
            is_distinct=has_evidence and all(len(x.unique()) == x.numel() for x in rows),
            restore_structure=_detect_structure(to_64_bits(_first_rows(values)))
            or _detect_structure(to_64_bits(_first_block(values))),
        )

    @property
    def is_structured_matrix(self) -> bool:
        """Whether it is positive definite or triangular. Scaling the values keeps both."""
        return self.restore_structure in (_positive_definite, _lower, _upper)

    @property
    def is_discrete(self) -> bool:
        return self._intervals is None

    @property
    def is_normalized(self) -> bool:
        return self.restore_structure in (_probabilities, _log_probabilities)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        """Return values that are distributed like the samples', and lie within their range."""
        parts = (*shape, 2) if self.dtype.is_complex else shape
        values = self._resample(math.prod(parts), generator).view(parts)
        return self.conform(torch.view_as_complex(values) if self.dtype.is_complex else values)

    def conform(self, values: torch.Tensor) -> torch.Tensor:
        """Return ``values`` with the samples' dtype, order and structure."""
        if self.is_sorted and values.dim():
            values = values.sort().values
        if self.restore_structure and values.numel():
            values = self.restore_structure(values)
        return values.to(self.dtype)

    def _resample(self, count: int, generator: torch.Generator) -> torch.Tensor:
        """Pick from a discrete pool, and interpolate between the quantiles of a continuous one."""
        if count and not len(self.pool):
            raise InvalidInput("the samples have no values to draw from")
        quantiles = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu")
        if self._intervals is None:
            return self.pool.take((quantiles * len(self.pool)).long())
        starts, widths = self._intervals
        index = quantiles.mul_(len(widths)).long()
        return starts.take(index).addcmul_(widths.take(index), quantiles.frac_())

    @cached_property
    def _intervals(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The sorted values of a continuous pool, and the distance from each to the next."""
        pool = self.pool
        is_discrete = not pool.is_floating_point() or not pool.isfinite().all()
        if is_discrete or len(pool.unique()) <= min(len(pool) / 2, 16) or len(pool) == 1:
            return None
        ordered = pool.sort().values
        return ordered, ordered.diff()


def _first_rows(x: torch.Tensor) -> torch.Tensor:
    """Return all of a tensor or, if it is large, enough to tell what it holds."""
    if x.numel() < LARGE_CALL:
        return x
    return x.reshape(-1, x.shape[-1])[:_ROWS_OF_LARGE] if x.dim() > 1 else x[: _ROWS_OF_LARGE**2]


def _first_block(x: torch.Tensor) -> torch.Tensor:
    """Return the upper left corner of a large square matrix, and nothing of any other tensor."""
    is_square = x.numel() >= LARGE_CALL and x.dim() > 1 and x.shape[-1] == x.shape[-2]
    return _first_rows(x)[:, :_ROWS_OF_LARGE] if is_square else x.new_empty(0)


def _spans(call: OpCall, slot: int, other: int, dim: int) -> bool:
    """Return whether a tensor ascends from 0 to the size of a dim of another."""
    x, shape = call.data[slot], call.data[other].shape
    if x.dim() != 1 or len(x) < 2 or x.dtype is torch.bool or dim >= len(shape):
        return False
    return bool(x[0] == 0 and x[-1] == shape[dim]) and _ascends(x)


def _ascends(values: torch.Tensor) -> bool:
    steps = values.diff()
    return bool((steps >= 0).all() and (steps > 0).any())


def _detect_structure(x: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Recognise a Hermitian or triangular matrix, a rotary table, or rows of probabilities."""
    if x.dtype is torch.int64 or x.numel() < 3 or len(x.abs().unique()) < 3:
        return None
    if x.dim() > 1 and x.shape[-1] == x.shape[-2] > 1:
        if torch.allclose(x, x.mH):
            return _positive_definite
        for triangle, restore in ((torch.tril, _lower), (torch.triu, _upper)):
            if torch.equal(x, triangle(x)):
                return restore
    if x.is_complex() or x.shape[-1] < 2:
        return None
    if x.shape[-1] % 2 == 0:
        for restore in (_with_equal_halves, _with_equal_pairs):
            if torch.equal(x, restore(x)):
                return restore
    if x.min() >= 0 and (x.sum(-1) - 1).abs().max() < 0.02:
        return _probabilities
    if x.logsumexp(-1).abs().max() < 0.02:
        return _log_probabilities
    return None


def _probabilities(x: torch.Tensor) -> torch.Tensor:
    x = x.abs() + (x == 0).all(-1, keepdim=True)
    return x / x.sum(-1, keepdim=True)


def _log_probabilities(x: torch.Tensor) -> torch.Tensor:
    return x.log_softmax(-1)


def _with_equal_halves(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x[..., : _half_width(x)]] * 2, -1)


def _with_equal_pairs(x: torch.Tensor) -> torch.Tensor:
    return x[..., : 2 * _half_width(x) : 2].repeat_interleave(2, -1)


def _half_width(x: torch.Tensor) -> int:
    if not x.dim() or x.shape[-1] % 2:
        raise InvalidInput("the samples' rows have each value twice")
    return x.shape[-1] // 2


def _lower(x: torch.Tensor) -> torch.Tensor:
    return _positive_definite(x).tril()


def _upper(x: torch.Tensor) -> torch.Tensor:
    return _positive_definite(x).triu()


def _positive_definite(x: torch.Tensor) -> torch.Tensor:
    if x.dim() < 2 or x.shape[-1] != x.shape[-2]:
        raise InvalidInput("the samples' matrix is square")
    return x @ x.mH / x.shape[-1] + torch.eye(x.shape[-1], dtype=x.dtype, device="cpu")
