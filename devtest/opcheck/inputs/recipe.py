"""A derived input as data, so that it can be planned, shrunk and described."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from devtest.opcheck.call import Call
from devtest.opcheck.inputs.axes import sizes_of
from devtest.opcheck.inputs.basis import Basis
from devtest.opcheck.inputs.layouts import lay_out
from devtest.opcheck.inputs.resizing import change_rank, with_sizes
from devtest.opcheck.inputs.values import revalue
from devtest.opcheck.operator import Invalid
from devtest.tensors.dtype_sets import dtype_name

_FAMILIES = ("sizes", "layouts", "values", "arguments")
POSITIVE = "all positive"
_HUGE_INTEGER = 2**10


class Change(NamedTuple):
    """A named change to some of the tensors."""

    name: str
    slots: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A sample, and what to do to it. With nothing to do, it is the sample as it was given."""

    basis: Basis
    sizes: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """New sizes, by the axis's number in the basis."""
    rank: int = 0
    """How many leading dims to add or, if negative, to drop."""
    scalars: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    values: Change | None = None
    layout: Change | None = None
    mixed: tuple[int, torch.dtype] | None = None
    order: int = 0
    """Which derivative is checked: none, the first or the second."""
    wanted: tuple[int, ...] = ()
    """The slots that require grad, if not all that can."""
    cotangent: str | None = None
    """A layout for grad_output, or ``POSITIVE``."""
    seed: int = 0

    def but(self, **changes: Any) -> "Recipe":
        return dataclasses.replace(self, **changes)

    @property
    def families(self) -> frozenset[str]:
        """The kinds of change in it."""
        layout = self.layout or self.cotangent
        used = (self.sizes or self.rank, layout, self.values, self.scalars or self.mixed)
        return frozenset(name for name, is_used in zip(_FAMILIES, used, strict=True) if is_used)

    @property
    def has_huge_integer(self) -> bool:
        return any(type(n) is int and abs(n) > _HUGE_INTEGER for n in self.scalars.values())

    @property
    def is_tiny(self) -> bool:
        """Whether a dim has become so short that a variance over it may be near zero by chance."""
        return self.rank < 0 or any(size <= 5 for size in self.sizes.values())

    def build(self) -> Call:
        """Make the input, or raise ``Invalid``."""
        call = self.basis.call
        generator = torch.Generator().manual_seed(self.seed)
        if self.sizes or self.scalars:
            call = self._resized(generator)
            if self.sizes and self.basis.growth.is_excessive(self.sizes, call.count_elements()):
                raise Invalid("its outputs would be too large")
        if self.rank:
            call = change_rank(call, self.rank, generator)
        if self.values:
            call = revalue(self.basis, call, *self.values, generator)
        if self.mixed:
            slot, dtype = self.mixed
            call = call.with_values({slot: call.leaves[slot].values.to(dtype)})
        return lay_out(call, *self.layout) if self.layout else call

    def _resized(self, generator: torch.Generator) -> Call:
        basis = self.basis
        sizes = sizes_of([(basis.axes[number], size) for number, size in self.sizes.items()])
        counts = {slot: n for slot, n in self.scalars.items() if (slot, None) in basis.sizes}
        call = with_sizes(basis, sizes | {(slot, None): n for slot, n in counts.items()}, generator)
        # A tensor may hold an argument's value as a marker, such as an ignore_index.
        for old, new in ((basis.call.leaves[slot], n) for slot, n in counts.items()):
            marked = {s: x.values for s, x in call.operands() if x.values.dtype is torch.int64}
            if old < 0:
                call = call.with_values(
                    {s: x.masked_fill(x == old, new) for s, x in marked.items()}
                )
        return call.replacing(self.scalars)

    def __str__(self) -> str:
        names = self.basis.call.names

        def on(change: Change, text: str) -> str:
            return f"{', '.join(names[slot] for slot in change.slots)} {text}"

        parts = ["other sizes"] * bool(self.sizes) + ["another rank"] * bool(self.rank)
        parts += [f"{names[slot]}={value!r}" for slot, value in self.scalars.items()]
        if self.values:
            parts.append(on(self.values, self.values.name))
        if self.mixed:
            parts.append(f"{names[self.mixed[0]]} as {dtype_name(self.mixed[1])}")
        if self.layout:
            parts.append(on(self.layout, self.layout.name))
        if self.cotangent:
            parts.append(f"grad_output {self.cotangent}")
        if self.wanted:
            parts.append(f"only {', '.join(names[slot] for slot in self.wanted)} requiring grad")
        sample = f"sample {self.basis.number} in {dtype_name(self.basis.dtype)}"
        return f"{sample}, with {'; '.join(parts)}" if parts else sample
