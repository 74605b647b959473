"""The shapes that a reference has for given sizes, found on the meta device, which has no data."""

import contextlib
import dataclasses
import itertools
import math
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from devtest.compare.tolerance import is_inexact
from devtest.tensors.tree import tensor_leaves
from devtest.verify.source import ProblemFile

Shape = tuple[int, ...]

_MIN_AXIS = 2
# With a few elements, a normalized row says little, and is badly conditioned.
_MIN_NORMALIZED = 8
_STAND_IN_FLOAT, _STAND_IN_INT = 0.5, 1


class ElementLimits(NamedTuple):
    """The most elements that all inputs, all parameters, and any one result should have."""

    inputs: int
    parameters: int
    result: int


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The shapes of one instance of a problem."""

    inputs: tuple[Shape, ...]
    parameters: tuple[Shape, ...]
    """Those of the parameters and the buffers."""
    init_arguments: str
    """The ``repr`` of what the constructor is given."""
    largest_result: int
    """The number of elements of the largest tensor that the forward pass computes."""
    result_elements: int
    """The number of elements of all those tensors together."""
    extents: Mapping[tuple[object, ...], int]
    """The shortest length of each axis or normalized row, up to the length that is enough."""
    failure: tuple[object, ...] | None
    """The type and the place of the error, if the forward pass raised one."""
    has_integer_input: bool

    @property
    def input_elements(self) -> int:
        return sum(map(math.prod, self.inputs))

    @property
    def parameter_elements(self) -> int:
        return sum(map(math.prod, self.parameters))

    @property
    def elements(self) -> int:
        """The number of elements of the inputs, the parameters or a result, whichever is most."""
        return max(self.input_elements, self.parameter_elements, self.largest_result)

    def fits(self, limits: ElementLimits) -> bool:
        return not self._excess_by(self, limits)

    def improves_on(self, other: "Footprint", limits: ElementLimits) -> bool:
        """Return whether it has less of what ``other`` has too much of."""
        return self._excess_by(other, limits) < other._excess_by(other, limits)

    def _excess_by(self, baseline: "Footprint", limits: ElementLimits) -> int:
        """Count the elements of the kinds in which ``baseline`` is over the limit."""
        count = self.input_elements if baseline.input_elements > limits.inputs else 0
        count += self.parameter_elements if baseline.parameter_elements > limits.parameters else 0
        return count + (self.result_elements if baseline.largest_result > limits.result else 0)

    def is_like(self, original: "Footprint") -> bool:
        """Return whether it is the same model, and has no axis or row that became degenerate."""
        return _ranks(self) == _ranks(original) and all(
            length >= original.extents.get(key, 0) for key, length in self.extents.items()
        )


def _ranks(footprint: Footprint) -> list[int]:
    return [len(shape) for shape in footprint.inputs + footprint.parameters]


def measure(reference: ProblemFile, sizes: Mapping[str, int], device: str = "meta") -> Footprint:
    """Run the reference with ``sizes``. Raise only if the model or its inputs cannot be made."""
    recorder = _ShapeRecorder(device)
    with warnings.catch_warnings(action="ignore"), torch.device(device), recorder, torch.no_grad():
        module = reference.run(sizes)
        arguments, inputs = module.get_init_inputs(), list(module.get_inputs())
        model = module.Model(*arguments)
        failure = None
        try:
            with recorder.recording():
                model(*inputs)
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            failure = type(error), *(line for _, line in frames)
    input_shapes = tuple(_shapes_in(inputs))
    parameters = tuple(_shapes_in(list(itertools.chain(model.parameters(), model.buffers()))))
    for number, shape in enumerate(input_shapes + parameters):
        recorder.add_shape(number, shape)
    details = repr(arguments), recorder.largest, recorder.total, recorder.extents, failure
    has_integers = any(not is_inexact(x.dtype) for x in tensor_leaves(inputs))
    return Footprint(input_shapes, parameters, *details, has_integers)


def _shapes_in(value: object) -> Iterator[Shape]:
    if isinstance(value, torch.Tensor):
        yield tuple(value.shape)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _shapes_in(item)


class _ShapeRecorder(TorchFunctionMode):
    """Keeps every tensor on one device, even if the file names another, and notes their shapes."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device, self._is_recording = device, False
        self.largest = self.total = 0
        self.extents: dict[tuple[object, ...], int] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0]
        if function is torch.Tensor.item and args[0].is_meta and not self._is_recording:
            # Constructors read values such as dropout rates from tensors.
            return _STAND_IN_FLOAT if args[0].is_floating_point() else _STAND_IN_INT
        if function is torch.Tensor.to:
            args = [self._device if isinstance(a, str | torch.device) else a for a in args]
        if kwargs.get("device") is not None:
            kwargs["device"] = self._device
        result = function(*args, **kwargs)
        if self._is_recording and not isinstance(result, torch.Size):
            self._record(function, [*args, *kwargs.values()], result)
        return result

    def add_shape(self, owner: object, shape: Shape) -> None:
        for axis, length in enumerate(shape):
            self._add_extent((owner, len(shape), axis), min(length, _MIN_AXIS))

    def _record(self, function: object, arguments: Sequence[Any], result: object) -> None:
        for shape in _shapes_in(result):
            self.largest = max(self.largest, math.prod(shape))
            self.total += math.prod(shape)
            self.add_shape(function, shape)
        if function is F.group_norm:
            self.add_shape("channels of a group", (arguments[0].shape[1] // arguments[1],))
        if length := _normalized_length(function, arguments):
            self._add_extent((function,), min(length, _MIN_NORMALIZED))

    def _add_extent(self, key: tuple[object, ...], length: int) -> None:
        self.extents[key] = min(length, self.extents.get(key, length))


def _normalized_length(function: object, arguments: Sequence[Any]) -> int | None:
    """Return how many elements share a mean or a variance, if ``function`` is a normalization."""
    if function in (F.layer_norm, F.rms_norm):
        return int(math.prod(arguments[1]))
    if function is F.group_norm:
        return int(math.prod(arguments[0].shape[1:]) // arguments[1])
    if function is F.instance_norm:
        return int(math.prod(arguments[0].shape[2:]))
    if function is F.batch_norm:
        return int(arguments[0].numel() // arguments[0].shape[1])
    return None
