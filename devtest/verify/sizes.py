"""Choosing the sizes at which a problem is checked.

A problem's own sizes take gigabytes. ``SizeSearch`` halves them while the reference still runs.
``check_op`` varies the inputs' sizes from there, but not those that the constructor fixes. So each
of those also gets an instance in which it is large.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from devtest.verify.measurement import ElementLimits, Footprint, measure
from devtest.verify.protocol import Sizes
from devtest.verify.source import ProblemFile

_LIMITS = ElementLimits(inputs=2**13, parameters=2**15, result=2**15)
_MAX_TRIAL_ELEMENTS = 2**18
_LARGE_ELEMENTS = 2**20
MAX_ELEMENTS = 2**24
"""The most elements of an instance. The search holds several copies of it, some in float64."""

# A small constant that shapes only a parameter is a kernel size or the like, and is kept.
_MIN_INPUT_SIZE, _MIN_PARAMETER_SIZE = 4, 16
# A kernel for a long axis may count on one tile, and Triton's matrix products need 16 elements.
_MIN_FIXED_SIZE, _MIN_LONG_FIXED_SIZE, _LONG_SIZE = 4, 16, 256
_ALTERNATIVE_GROWTH = 4


class SizeSearch:
    """Finds which of a reference's constants are sizes, and other values for them.

    Making one raises the reference's error if its model or inputs cannot be made without data.
    ``on_progress`` is called before each run of the reference.
    """

    def __init__(self, reference: ProblemFile, on_progress: Callable[[], object] = bool) -> None:
        self._reference, self._on_progress = reference, on_progress
        self._original = self._measure({})
        self._footprints: dict[frozenset[tuple[str, int]], Footprint | None] = {}
        self.original: Sizes = {}
        """The problem's own value of each size."""
        self._fixed: list[str] = []
        """The sizes that the constructor is given, or that shape a parameter."""
        self._shapes_inputs: set[str] = set()
        self._shapes_parameters: set[str] = set()
        for name, value in reference.constants.items():
            if value >= _MIN_INPUT_SIZE:
                self._classify(name, value)
        self._path = list(self._shrink())

    @property
    def smallest(self) -> Sizes:
        return self._path[-1]

    def elements(self, sizes: Sizes) -> float:
        """Return ``Footprint.elements``, or infinity if the reference does not take the sizes."""
        footprint = self._footprint(sizes)
        return footprint.elements if footprint else math.inf

    def alternatives(self) -> list[Sizes]:
        """Return larger instances, smallest first, for a candidate that refuses ``smallest``.

        Some have all sizes larger, for a candidate that needs whole tiles. The others have some of
        the problem's own sizes, for a candidate that was written for exactly those.
        """
        found, last = [], self.elements(self.smallest)
        for sizes in reversed(self._path):
            if self.elements(sizes) >= last * _ALTERNATIVE_GROWTH:
                found.append(sizes)
                last = self.elements(sizes)
        names = list(self.original)
        subsets = [names, self._fixed, *([name] for name in names)]
        subsets += [[other for other in names if other != name] for name in names]
        found += [self.smallest | {n: self.original[n] for n in subset} for subset in subsets]
        fitting = (sizes for sizes in _unique(found) if self.elements(sizes) <= MAX_ELEMENTS)
        return sorted((sizes for sizes in fitting if sizes != self.smallest), key=self.elements)

    def enlarged(self, base: Sizes) -> list[list[Sizes]]:
        """Return, for each size that the constructor fixes, ways to make it large in ``base``.

        It grows alone if it can. For a candidate that refuses that, it then grows together with
        the sizes that the problem has equal to it.
        """
        found = []
        for name in self._fixed:
            ways = [
                self._enlarge(base, name, each) for each in ([name], self._twins_of(name, base))
            ]
            if not any(ways):
                ways = [self._enlarge(base, name, self._equals_of(name, base))]
            if (valid := _unique(filter(None, ways))) and valid not in found:
                found.append(valid)
        return found

    def _enlarge(self, base: Sizes, name: str, group: list[str]) -> Sizes | None:
        values = sorted({sizes[name] for sizes in self._path}, reverse=True)
        larger = (base | dict.fromkeys(group, value) for value in values if value > base[name])
        return next((sizes for sizes in larger if self.elements(sizes) <= _LARGE_ELEMENTS), None)

    def _classify(self, name: str, value: int) -> None:
        """Add a constant to the sizes, if inputs or parameters grow with it."""
        if (pair := self._smaller_and_larger(name, value)) is None:
            return
        small, large = pair
        if len(small.parameters) != len(large.parameters):  # It counts layers.
            return
        if large.input_elements > small.input_elements:
            self._shapes_inputs.add(name)
        elif value < _MIN_PARAMETER_SIZE:
            return
        if large.parameter_elements > small.parameter_elements:
            self._shapes_parameters.add(name)
        if name in self._shapes_inputs | self._shapes_parameters:
            self.original[name] = value
            if name in self._shapes_parameters or large.init_arguments != small.init_arguments:
                self._fixed.append(name)

    def _smaller_and_larger(self, name: str, value: int) -> tuple[Footprint, Footprint] | None:
        """Return two footprints that differ in one constant, which may divide or be divided."""
        with contextlib.suppress(Exception):
            return self._original, self._measure({name: 2 * value})
        with contextlib.suppress(Exception):
            return self._measure({name: value // 2}), self._original
        return None

    def _shrink(self) -> Iterator[Sizes]:
        """Yield the original sizes, and then ever smaller ones."""
        sizes: Sizes | None = self.original
        while sizes is not None:
            yield sizes
            sizes = next(itertools.chain(self._smaller_than(sizes), self._separated(sizes)), None)

    def _smaller_than(self, sizes: Sizes) -> Iterator[Sizes]:
        """Yield the valid ways to halve a size that makes something too large, the best first."""
        current = self._footprint(sizes) or self._original
        if current.fits(_LIMITS):
            return
        # Of two equal sizes the one that was smaller goes first, so that their order is kept.
        for name in sorted(sizes, key=lambda name: (-sizes[name], self.original[name], name)):
            # Sizes that the problem has equal stay so, if they can.
            groups = self._twins_of(name, sizes), [name], self._equals_of(name, sizes)
            for value, group in itertools.product(halves_of(sizes[name]), groups):
                if value >= max(map(self._minimum, group)):
                    footprint = self._footprint(smaller := sizes | dict.fromkeys(group, value))
                    if footprint and footprint.improves_on(current, _LIMITS):
                        yield smaller

    def _separated(self, sizes: Sizes) -> Iterator[Sizes]:
        """Yield ways to halve an input's size that has come to equal an unrelated one.

        With equal sizes, the search cannot tell which dim bounds an index in another input.
        """
        if not self._original.has_integer_input:
            return
        for name in sorted(sizes, key=self.original.__getitem__):
            twins = self._twins_of(name, sizes)
            if twins == self._equals_of(name, sizes) or not set(twins).isdisjoint(self._fixed):
                continue
            for value in halves_of(sizes[name]):
                smaller = sizes | dict.fromkeys(twins, value)
                is_distinct = value >= _MIN_INPUT_SIZE and value not in sizes.values()
                if is_distinct and self._footprint(smaller):
                    yield smaller

    def _minimum(self, name: str) -> int:
        if name not in self._fixed:
            return 1
        return _MIN_LONG_FIXED_SIZE if self.original[name] >= _LONG_SIZE else _MIN_FIXED_SIZE

    def _twins_of(self, name: str, sizes: Sizes) -> list[str]:
        """Return the sizes that equal this one both now and in the problem."""
        equals = self._equals_of(name, sizes)
        return [other for other in equals if self.original[other] == self.original[name]]

    @staticmethod
    def _equals_of(name: str, sizes: Sizes) -> list[str]:
        return [other for other in sizes if sizes[other] == sizes[name]]

    def _footprint(self, sizes: Sizes) -> Footprint | None:
        """Return the footprint, or None if the reference fails or degenerates with these sizes."""
        key = frozenset(sizes.items())
        if key not in self._footprints:
            try:
                self._footprints[key] = self._measure_if_valid(sizes)
            except Exception:
                self._footprints[key] = None
        return self._footprints[key]

    def _measure(self, sizes: Sizes, device: str = "meta") -> Footprint:
        self._on_progress()
        return measure(self._reference, sizes, device)

    def _measure_if_valid(self, sizes: Sizes) -> Footprint | None:
        footprint = self._measure(sizes)
        if footprint.failure:
            # A forward pass that needs data fails on the meta device at any size.
            if footprint.failure != self._original.failure:
                return None
            is_affordable = footprint.elements <= _MAX_TRIAL_ELEMENTS
            if is_affordable and self._measure(sizes, "cpu").failure:
                return None
        return footprint if footprint.is_like(self._original) else None


def halves_of(size: int) -> list[int]:
    """Return sizes of about half, the best first.

    An odd size stays odd, since the problem may be about the remainder. An even one keeps as much
    of its divisibility by two as it can, or else its other factors.

    >>> halves_of(4096), halves_of(4095), halves_of(96)
    ([2048], [2047], [32, 48])
    """
    half = size // 2
    if half < 2:
        return []
    if size % 2:
        return [half | 1]
    power = min(size & -size, 1 << (half.bit_length() - 1))
    return list(dict.fromkeys([half - half % power, half]))


def _unique(instances: Iterable[Sizes]) -> list[Sizes]:
    return list({frozenset(sizes.items()): sizes for sizes in instances}.values())
