"""Checks the forward-mode derivatives that an ``OpInfo`` declares, against reverse mode.

For a Jacobian ``J``, a tangent ``t`` and a cotangent ``v``, forward mode gives ``J t`` and reverse
mode gives ``v J``. So ``v . (J t)`` must equal ``(v J) . t``. One backward pass for each output
then checks the tangents of any inputs, and nothing has to run in a wider dtype.

The modes may choose different slopes at a tie or a kink, and both lose digits beside a pole. So a
difference counts only if it is still there on each of several nearby inputs.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import SkipTest

import numpy as np
import torch
from torch.autograd import forward_ad

from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.core.global_state import set_rng_seed
from devtest.numerics.error_models import relative_tolerance, root_mean_square
from devtest.numerics.gradient_checks import random_cotangents
from devtest.opcheck.suite.context import OpTestContext
from devtest.opinfo import calls
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors import tree
from devtest.tensors.creation import noncontiguous_like
from devtest.torch_names.decorators import freeze_rng_state

__unittest = __tracebackhide__ = True

_Tensors = Sequence[torch.Tensor]
_COTANGENTS_PER_OUTPUT = 2
"""An error can happen to be orthogonal to one cotangent."""
_NEARBY_INPUTS = 12
_SMALLEST_STEP = 0.005


def check_forward_mode(context: OpTestContext, slack: float) -> None:
    """Check the operator's tangents on each sample, and those of its backward if it has them."""
    op, tolerance = context.op, _TangentTolerance(slack, context.minimum_tolerance)

    def check(function: _Function) -> None:
        if function.inputs:
            context.comparisons.append(_FunctionCheck(function, tolerance).run())

    samples = op.sample_inputs(context.device, context.dtype, requires_grad=True)
    for sample in context.supported(samples):
        with context.allowing_known_failures(sample), np.errstate(all="ignore"):
            check(function := _sample_function(op, sample))
            if op.supports_fwgrad_bwgrad and op.supports_autograd:
                with context.allowing_known_failures(sample, order=2):
                    check(_backward_function(op, function))
    if not any(context.comparisons):
        why = "no sample has a finite gradient" if op.supports_autograd else "it has no backward"
        raise SkipTest(f"{op.full_name}: no forward derivative could be compared, since {why}")


class _TangentTolerance(NamedTuple):
    """The suite's ``slack``, and the least relative error that the test's overrides allow."""

    slack: float
    minimum: float

    def relative(self, tensors: _Tensors) -> float:
        """Return the error allowed in the least precise tensor, for sums along the longest dim."""
        terms = max((size for x in tensors for size in x.shape), default=1)
        rtol = max(relative_tolerance(x.dtype, terms) for x in tensors)
        return max(self.slack * rtol, self.minimum)


# What is differentiated


@dataclasses.dataclass(frozen=True, eq=False)
class _Function:
    """An operator on one sample, or its backward, as a function of its differentiable tensors."""

    name: str
    flag: str
    """The field of ``OpInfo`` that declares its forward mode."""
    call: Callable[[_Tensors], list[torch.Tensor]]
    inputs: _Tensors
    input_names: Sequence[str]
    output_names: Sequence[str] = ()
    has_reverse_mode: bool = True
    order: int = 1

    def output_name(self, index: int) -> str:
        return self.output_names[index] if self.output_names else f"output {index}"


def _sample_function(op: OpInfo, sample: SampleInput) -> _Function:
    given = (sample.input, *sample.args), sample.kwargs
    parameters = calls.parameters_of(op.op)
    names = {
        path: _argument_name(path, parameters)
        for path, leaf in tree.leaves_with_paths(given)
        if torch.is_tensor(leaf) and leaf.requires_grad and leaf.layout is torch.strided
    }

    def call(inputs: _Tensors) -> list[torch.Tensor]:
        by_path = dict(zip(names, inputs, strict=True))
        arguments = tree.replace_leaves(by_path.get, given)
        # The operator may write to its arguments.
        args, kwargs = tree.map_leaves(calls.clone_with_strides, arguments)
        if op.is_random:
            with freeze_rng_state():
                set_rng_seed()
                output = op.gradcheck_wrapper(op.op, *args, **kwargs)
        else:
            output = op.gradcheck_wrapper(op.op, *args, **kwargs)
        outputs = tree.tensor_leaves(sample.output_process_fn_grad(output))
        return [y if y.layout is torch.strided else y.to_dense() for y in outputs]

    leaves = dict(tree.leaves_with_paths(given))
    return _Function(
        op.full_name,
        "supports_forward_ad",
        call,
        [calls.clone_with_strides(leaves[path].detach()) for path in names],
        list(names.values()),
        has_reverse_mode=op.supports_autograd,
    )


def _argument_name(path: Sequence[Any], parameters: Sequence[str]) -> str:
    """Name a leaf of ``(args, kwargs)``."""
    _, key, *inner = path
    if isinstance(key, int):
        key = parameters[key] if key < len(parameters) else f"argument {key}"
    return f"{key}" + "".join(f"[{each!r}]" for each in inner)


def _backward_function(op: OpInfo, forward: _Function) -> _Function:
    """Return the gradients of a function, as a function of its inputs and of the cotangents."""
    count, outputs = len(forward.inputs), forward.call(_as_variables(forward.inputs))
    chosen = [index for index, y in enumerate(outputs) if y.requires_grad]

    def call(inputs: _Tensors) -> list[torch.Tensor]:
        variables = [x if x.requires_grad else x.clone().requires_grad_() for x in inputs[:count]]
        results = forward.call(variables)
        roots = [results[index] for index in chosen]
        # As in torch.func. Without create_graph, some formulas reuse results that have no tangent.
        return _gradients(roots, variables, inputs[count:], create_graph=True)

    return _Function(
        f"the backward of {forward.name}",
        "supports_fwgrad_bwgrad",
        call,
        [*forward.inputs, *_random_like([outputs[index] for index in chosen], seed=0)],
        [*forward.input_names, *(f"grad_output {index}" for index in chosen)],
        [f"the gradient of {name}" for name in forward.input_names],
        has_reverse_mode=bool(op.supports_gradgrad),
        order=2,
    )


def _as_variables(inputs: _Tensors) -> list[torch.Tensor]:
    return [x.detach().requires_grad_() for x in inputs]


def _random_like(tensors: _Tensors, seed: int) -> list[torch.Tensor]:
    drawn = random_cotangents(list(tensors), torch.Generator().manual_seed(seed))
    return [values.to(x.device) for values, x in zip(drawn, tensors, strict=True)]


def _gradients(
    roots: _Tensors, variables: _Tensors, cotangents: _Tensors, create_graph: bool = False
) -> list[torch.Tensor]:
    if not (roots and all(y.requires_grad for y in roots)):
        return [x.new_zeros(x.shape) for x in variables]
    gradients = torch.autograd.grad(
        roots, variables, cotangents, True, create_graph, materialize_grads=True
    )
    return [each if each.layout is torch.strided else each.to_dense() for each in gradients]


def _as_array(tensor: torch.Tensor) -> Array:
    """Return the values in 64 bits, so that the dot products add no error of their own."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    # The copy also gives storage to a tensor that only stands for zeros.
    return torch.empty(tensor.shape, dtype=wide, device="cpu").copy_(tensor.detach().cpu()).numpy()


# The two modes


class _Direction(NamedTuple):
    """The inputs that get a tangent, and the memory layout."""

    positions: Sequence[int]
    has_gaps: bool = False

    def describe(self, function: _Function) -> str:
        names = ", ".join(function.input_names[position] for position in self.positions)
        only = "only " if len(self.positions) < len(function.inputs) else ""
        return f"a {'non-contiguous ' if self.has_gaps else ''}tangent {only}for {names}"


def _directions(function: _Function) -> Iterator[_Direction]:
    everything = range(len(function.inputs))
    yield _Direction(everything)
    if len(everything) > 1:  # Formulas have separate branches for a missing tangent.
        yield from (_Direction((position,)) for position in everything)
    if _accepts_gaps(function):
        yield _Direction(everything, has_gaps=True)


def _accepts_gaps(function: _Function) -> bool:
    """Return whether the layout leaves the outputs the same. It does not for ``as_strided``."""
    try:
        spaced = function.call([noncontiguous_like(x) for x in function.inputs])
    except Exception:
        return False
    for y, plain in zip(spaced, function.call(function.inputs), strict=True):
        rtol, expected = relative_tolerance(y.dtype, y.numel()), _as_array(plain)
        atol = rtol * root_mean_square(expected)
        if y.shape != plain.shape or not np.allclose(_as_array(y), expected, rtol, atol, True):
            return False
    return True


def _run_forward(
    function: _Function, inputs: _Tensors, tangents: _Tensors, direction: _Direction
) -> list[torch.Tensor | None]:
    """Run forward mode. An output that it leaves without a tangent gets None."""
    # torch copies a tangent into the layout of its input, so both need the gaps.
    duals = [noncontiguous_like(x) if direction.has_gaps else x for x in inputs]
    try:
        with forward_ad.dual_level():
            for position in direction.positions:
                duals[position] = forward_ad.make_dual(duals[position], tangents[position])
            return [forward_ad.unpack_dual(y).tangent for y in function.call(duals)]
    except Exception as error:
        problem = f"it raises {calls.summarize_error(error)}"
        raise _missing_derivative(function, direction, problem) from error


def _heading(function: _Function, direction: _Direction) -> str:
    return (
        f"The forward derivative of {function.name} is wrong, with {direction.describe(function)}."
    )


def _missing_derivative(function: _Function, direction: _Direction, problem: str) -> AssertionError:
    return AssertionError(
        f"Forward mode is declared for {function.name}, but with {direction.describe(function)} "
        f"{problem}\nGive it that derivative, or write {function.flag}=False."
    )


class _ReverseProbe(NamedTuple):
    """A cotangent for one output, and what reverse mode gives for it."""

    output: int
    cotangent: Array
    terms: list[Array]
    """For each input, its gradient times its tangent, element by element."""


class _DotProducts(NamedTuple):
    """The same number from each mode, and the difference that rounding explains."""

    forward: float
    reverse: float
    allowed: float

    @property
    def difference(self) -> float:
        return self.forward - self.reverse

    @property
    def agree(self) -> bool:
        return abs(self.difference) <= self.allowed


class _Point:
    """Both modes of a function at one input. Each pass runs once, when it is first needed."""

    def __init__(self, function: _Function, inputs: _Tensors, tolerance: _TangentTolerance) -> None:
        self._function, self._inputs, self._tolerance = function, inputs, tolerance
        self._variables = _as_variables(inputs)
        self.outputs = function.call(self._variables)
        self._tangents = _random_like(inputs, seed=1)
        self._tangent_arrays = list(map(_as_array, self._tangents))
        self._forward_passes: dict[_Direction, list[torch.Tensor | None]] = {}
        self._probes: dict[tuple[int, int], _ReverseProbe] = {}

    def output_tangents(self, direction: _Direction) -> list[torch.Tensor | None]:
        if direction not in self._forward_passes:
            found = _run_forward(self._function, self._inputs, self._tangents, direction)
            self._forward_passes[direction] = found
        return self._forward_passes[direction]

    def probe(self, output: int, number: int) -> _ReverseProbe:
        """Return one of an output's random probes. It leaves out what is NaN or infinite."""
        if (output, number) not in self._probes:
            y = self.outputs[output]
            cotangent = _as_array(_random_like([y], seed=2 + number)[0])
            cotangent[~np.isfinite(_as_array(y))] = 0
            self._probes[output, number] = self._run_reverse(output, cotangent)
        return self._probes[output, number]

    def _run_reverse(self, output: int, cotangent: Array) -> _ReverseProbe:
        y = self.outputs[output]
        seed = torch.empty(y.shape, dtype=y.dtype, device="cpu").copy_(torch.from_numpy(cotangent))
        try:
            gradients = _gradients([y], self._variables, [seed.to(y.device)])
        except Exception as error:
            raise AssertionError(
                f"The forward derivative of {self._function.name} cannot be checked, since reverse "
                f"mode raises {calls.summarize_error(error)}"
            ) from error
        pairs = zip(gradients, self._tangent_arrays, strict=True)
        return _ReverseProbe(
            output, cotangent, [np.ravel(_as_array(g).conj() * t) for g, t in pairs]
        )

    def dot_products(self, direction: _Direction, probe: _ReverseProbe) -> _DotProducts:
        y, tangent = self.outputs[probe.output], self.output_tangents(direction)[probe.output]
        values = 0 if tangent is None else _as_array(tangent)
        forward = np.where(probe.cotangent != 0, probe.cotangent.conj() * values, 0)
        reverse = np.concatenate([probe.terms[position] for position in direction.positions])
        # The terms have random signs, so their rounding errors add up as a Euclidean norm does.
        scale = _norm(forward) + _norm(reverse)
        if self._function.order == 2:
            # Many second derivatives are zero only by cancellation, among terms of this size.
            scale = max(scale, _norm(np.concatenate(probe.terms)))
        rtol = self._tolerance.relative([y, *self._inputs]) * self._function.order
        underflow = torch.finfo(y.dtype).tiny * _norm(probe.cotangent)
        return _DotProducts(forward.real.sum(), reverse.real.sum(), rtol * scale + underflow)

    def describe_error(self, direction: _Direction, probe: _ReverseProbe) -> str:
        """Describe one wrong element, which is found by keeping the worse half of the cotangent."""

        def restricted(elements: Array, values: Any) -> _DotProducts:
            cotangent = np.zeros_like(probe.cotangent)
            cotangent.flat[elements] = values
            return self.dot_products(direction, self._run_reverse(probe.output, cotangent))

        def error(elements: Array) -> float:
            difference = restricted(elements, probe.cotangent.flat[elements]).difference
            return math.inf if math.isnan(difference) else abs(difference)

        elements = np.flatnonzero(probe.cotangent)
        while len(elements) > 1:
            elements = max(np.array_split(elements, 2), key=error)
        index = tuple(map(int, np.unravel_index(elements[0], probe.cotangent.shape)))
        units = (1, 1j) if np.iscomplexobj(probe.cotangent) else (1,)
        parts = [(unit, restricted(elements, unit)) for unit in units]
        actual = sum(unit * part.forward for unit, part in parts)
        expected = sum(unit * part.reverse for unit, part in parts)
        return f"Expected {expected:.6g} at index {index}, as in reverse mode, but got {actual:.6g}"


def _norm(values: Array) -> float:
    return root_mean_square(values) * math.sqrt(values.size)


# The verdict


class _FunctionCheck:
    """Compares the two modes of one function, in each direction and for each output."""

    def __init__(self, function: _Function, tolerance: _TangentTolerance) -> None:
        self._function, self._tolerance = function, tolerance
        self._point = _Point(function, function.inputs, tolerance)
        self._nearby: dict[int, _Point] = {}

    def run(self) -> bool:
        """Raise ``AssertionError`` for a wrong tangent. Return whether anything was compared."""
        has_compared = False
        outputs = [index for index, y in enumerate(self._point.outputs) if is_inexact(y.dtype)]
        directions = list(_directions(self._function))
        if self._function.has_reverse_mode:
            for each in itertools.product(directions, outputs, range(_COTANGENTS_PER_OUTPUT)):
                has_compared |= self._compare(*each)
        # This comes last, so that a known defect in a dtype does not hide a wrong value.
        for direction in directions:
            self._check_dtypes(direction)
        return has_compared

    def _check_dtypes(self, direction: _Direction) -> None:
        """Check each tangent's dtype. torch itself refuses a tangent of the wrong shape."""
        pairs = zip(self._point.outputs, self._point.output_tangents(direction), strict=True)
        for index, (y, tangent) in enumerate(pairs):
            if tangent is not None and tangent.dtype is not y.dtype:
                raise AssertionError(
                    f"{_heading(self._function, direction)}\n"
                    f"The tangent of {self._function.output_name(index)} has dtype "
                    f"{tangent.dtype}, and should have {y.dtype}."
                )

    def _compare(self, direction: _Direction, output: int, number: int) -> bool:
        """Return whether the modes agree for one probe, here or nearby. False means undecided."""
        if (found := _measure(self._point, direction, output, number)) is None:
            return False
        if found.agree:
            return True
        # Most nearby inputs differ too if they have 16 bits, and so have ties of their own, or if
        # the true derivative is a zero that comes from cancellation. But those differences vary.
        rtol = self._tolerance.relative(self._function.inputs)
        is_coarse = any(x.dtype.to_real().itemsize <= 2 for x in self._function.inputs)
        may_be_noise = is_coarse or abs(found.difference) < math.sqrt(rtol)
        for other in self._measure_nearby(direction, output, number):
            if other.agree:
                return True
            change = abs(other.difference - found.difference)
            if may_be_noise and change > abs(found.difference) / 2:
                return False
        raise self._failure(direction, self._point.probe(output, number), found)

    def _measure_nearby(
        self, direction: _Direction, output: int, number: int
    ) -> Iterator[_DotProducts]:
        for seed in range(_NEARBY_INPUTS):
            try:
                if seed not in self._nearby:
                    inputs = _perturbed(self._function.inputs, seed)
                    self._nearby[seed] = _Point(self._function, inputs, self._tolerance)
                found = _measure(self._nearby[seed], direction, output, number)
            except Exception:  # The input has left the operator's domain.
                continue
            if found is not None:
                yield found

    def _failure(
        self, direction: _Direction, probe: _ReverseProbe, found: _DotProducts
    ) -> AssertionError:
        function, name = self._function, self._function.output_name(probe.output)
        if self._point.output_tangents(direction)[probe.output] is None:
            error = _missing_derivative(function, direction, f"{name} gets none.")
            # The cause makes this a missing kernel, which is a skip on an unverified device.
            error.__cause__ = NotImplementedError(f"forward mode gives {name} no tangent")
            return error
        return AssertionError(
            f"{_heading(function, direction)}\n"
            f"The tangent of {name} is wrong. {self._point.describe_error(direction, probe)}\n"
            f"Its dot product with a random cotangent is {found.forward:.6g}, and should be "
            f"{found.reverse:.6g} (up to {found.allowed:.3g} allowed).\n"
            "If the gradient fails its own test, the fault may be in reverse mode."
        )


def _measure(point: _Point, direction: _Direction, output: int, number: int) -> _DotProducts | None:
    """Return the dot products for one probe, or None if reverse mode gives nothing to compare."""
    probe = point.probe(output, number)
    found = point.dot_products(direction, probe)
    return found if probe.cotangent.any() and math.isfinite(found.reverse) else None


def _perturbed(inputs: _Tensors, seed: int) -> list[torch.Tensor]:
    """Move each element, zeros included, by enough to break ties and to survive rounding."""
    moved = []
    for x, noise in zip(inputs, _random_like(inputs, seed=100 + seed), strict=True):
        step = max(_SMALLEST_STEP, math.sqrt(torch.finfo(x.dtype).eps) / 2)
        size = x.abs().nan_to_num(0, 0, 0).masked_fill(x == 0, 1)
        moved.append(calls.clone_with_strides(x).add_(step * size * noise))
    return moved
