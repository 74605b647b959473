"""A sample that inputs are derived from: its axes, and how the operator behaves on it."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.numerics.error_models import root_mean_square, roughly_equal
from devtest.opcheck import work
from devtest.opcheck.backward import Detached, ForwardPass, GradientIsNone
from devtest.opcheck.call import LARGE_CALL, OpCall
from devtest.opcheck.inputs.axes import AxisFinder, SizeAxis, SizeConstraint
from devtest.opcheck.inputs.interpreter_work import WorkModel, interpreted_work
from devtest.opcheck.inputs.lengths import Lengths, find_lengths
from devtest.opcheck.inputs.profile import SampleProfile, SizePosition
from devtest.opcheck.memory import KernelMode
from devtest.opcheck.operator import InvalidInput, OpUnderTest
from devtest.opcheck.reference import as_array
from devtest.opcheck.refusals import means_no_gradient
from devtest.opcheck.rounded_forward import follows_rounded_tie
from devtest.opinfo.calls import error_from, summarize_error

AxisSizes = Mapping[int, int]
"""New sizes for some of a sample's axes, by their index in ``BaseSample.axes``."""

_MIN_ELEMENTS_FOR_SCALE = 16
_EXPENSIVE = 15 * work.PER_CALL
_MAX_INTERPRETED_WORK = 500 * work.PER_INTERPRETED_ACCESS
_PROBE_OFFSET = 4096
# A derived input may have this many output elements, or this many for each input element.
_MAX_OUTPUTS = 2**22
_MAX_OUTPUTS_PER_INPUT = 64
_MAX_GROWTH_DEGREE = 4


@dataclasses.dataclass(frozen=True, eq=False)
class BaseSample(SampleProfile):
    """A sample that inputs are derived from, with its axes and the operator's behaviour on it."""

    calls_of_dtype: Sequence[OpCall]
    """All the samples in this dtype."""
    number: int
    dtype: torch.dtype
    largest_sibling_outputs: Sequence[torch.Tensor]
    original: OpCall | None = None
    """The user's large sample, if ``call`` is a smaller copy of it."""

    @property
    def is_huge(self) -> bool:
        """Whether it is checked only once, and smaller inputs get the checks that repeat calls."""
        return self.call.count_elements() >= LARGE_CALL

    # What can be varied

    @cached_property
    def _axis_finder(self) -> AxisFinder:
        return AxisFinder(self)

    @property
    def axes(self) -> list[SizeAxis]:
        return self._axis_finder.axes

    @property
    def size_constraints(self) -> list[SizeConstraint]:
        return self._axis_finder.constraints

    @cached_property
    def lengths(self) -> list[Lengths]:
        return list(find_lengths(self, self.axes))

    @cached_property
    def unstructured_floats(self) -> tuple[int, ...]:
        """The slots of the floating tensors whose values have no structure to keep."""
        slots = [slot for slot in self.call.inexact_slots() if slot in self.call.argument_data]
        return tuple(slot for slot in slots if not self.distributions[slot].restore_structure)

    @cached_property
    def free_scalars(self) -> list[int]:
        """The slots of the scalars that belong to no axis."""
        tied = {member.position for axis in self.axes for member in axis.members}
        slots = [slot for slot in self.call.scalar_slots() if slot not in self.longest_segments]
        return [slot for slot in slots if (slot, None) not in tied]

    @cached_property
    def few_rows(self) -> dict[int, int]:
        """For a kernel that takes the interpreter long, small sizes for all but the last dims.

        Its time goes with the number of programs, and hardly with the width of a block.
        """
        if self.interpreted_work < _EXPENSIVE:
            return {}
        last_dims = {(slot, x.dim() - 1) for slot, x in self.call.data.items() if x.dim() > 1}
        rows = {n: axis for n, axis in enumerate(self.axes) if last_dims.isdisjoint(axis.dims)}
        sizes = {n: axis.round_up(2 if i else 3) for i, (n, axis) in enumerate(rows.items())}
        return {number: size for number, size in sizes.items() if size < rows[number].size}

    # The size of a resized input

    def member_sizes(self, sizes: AxisSizes) -> dict[SizePosition, int]:
        """Return the size of each dim and int argument that belongs to the resized axes."""
        found: dict[SizePosition, int] = {}
        for number, size in sizes.items():
            for position, own in self.axes[number].member_sizes(size).items():
                found[position] = max(own, found.get(position, own))  # It may be in two axes.
        return found

    def count_elements(self, sizes: AxisSizes) -> int:
        changed = self.member_sizes(sizes)
        return sum(
            math.prod(changed.get((slot, dim), size) for dim, size in enumerate(x.shape))
            for slot, x in self.call.argument_data.items()
        )

    def fit_sizes(self, sizes: AxisSizes, max_elements: int) -> dict[int, int]:
        """Return ``sizes`` with the other axes shrunk, as far as the input is too large."""
        sizes = {**self.few_rows, **sizes}
        free = {number: axis.size for number, axis in enumerate(self.axes) if number not in sizes}
        while too_long := free.keys() & self.axes_to_shrink(sizes, max_elements):
            number = max(sorted(too_long), key=free.__getitem__)
            work_at = [self.forward_work.predict({number: size}) for size in (2, 3)]
            least = 2 if work_at[0] < 0.8 * work_at[1] else 3
            smaller = self.axes[number].round_up(max(free[number] // 2, least))
            if smaller < free[number]:
                sizes[number] = free[number] = smaller
            else:
                del free[number]
        return sizes

    def axes_to_shrink(self, sizes: AxisSizes, max_elements: int) -> list[int]:
        """Return the axes that make an input too large, or too slow for Triton's interpreter."""
        if self.count_elements(sizes) > max_elements:
            return list(range(len(self.axes)))
        model = self.backward_work
        return model.costly_axes if model.predict(sizes) > _MAX_INTERPRETED_WORK else []

    def has_too_many_outputs(self, sizes: AxisSizes, input_elements: int) -> bool:
        """Predict whether the outputs would far exceed the inputs, as in an outer product."""
        factors = {n: max(size / self.axes[n].size, 1) for n, size in sizes.items()}
        output_elements = max(sum(y.numel() for y in self.outputs), 1)
        limit = max(_MAX_OUTPUTS, _MAX_OUTPUTS_PER_INPUT * input_elements) / output_elements
        if math.prod(factors.values()) ** _MAX_GROWTH_DEGREE <= limit:
            return False
        return bool(math.prod(x ** self._growth_degrees[n] for n, x in factors.items()) > limit)

    @cached_property
    def _growth_degrees(self) -> list[int]:
        """For each axis, the power of its size by which the number of output elements grows."""

        def count_outputs(axis: SizeAxis, factor: int) -> int:
            expected = self.op.expected(axis.resize(self, factor * axis.size))
            return max(sum(x.size for x in expected if x is not None), 1)

        def degree(axis: SizeAxis) -> int:
            try:
                small, large = count_outputs(axis, 2), count_outputs(axis, 4)
            except InvalidInput:
                return 1
            return max(round(math.log2(large / small)), 0)

        return list(map(degree, self.axes))

    # The operator's behaviour on the sample

    @cached_property
    def output_scales(self) -> list[float]:
        """The magnitude of each output. One with few elements also uses the largest sibling's."""
        scales = [root_mean_square(as_array(output)) for output in self.outputs]
        pairs = zip(self.outputs, self.largest_sibling_outputs, strict=False)
        for index, (own, other) in enumerate(pairs):
            if own.numel() < _MIN_ELEMENTS_FOR_SCALE <= other.numel():
                scales[index] = max(scales[index], min(root_mean_square(as_array(other)), 1))
        return scales

    @cached_property
    def only_selects(self) -> bool:
        """Whether an output holds nothing but elements of the inputs, and zeros."""
        inputs = [as_array(self.call.data[slot]).ravel() for slot in self.call.inexact_slots()]
        elements = np.concatenate([np.zeros(1), *inputs])
        outputs = (as_array(y) for y in self.outputs if y.is_floating_point())
        return any(np.isin(y, elements).all() and not np.isin(y, (0, 1)).all() for y in outputs)

    @cached_property
    def masks_with_infinity(self) -> bool:
        """Whether the reference turns ordinary finite values into infinities."""
        if self.op.is_own_reference or self.op.is_torchs_own or not self.call.is_finite():
            return False
        expected = self.op.expected_or_none(self.call) or []
        return any(x is not None and np.isinf(x).any() for x in expected)

    @cached_property
    def casts_to_low_precision(self) -> bool:
        """Whether an output has under 32 bits even when the inputs have the widest dtype."""
        if self.dtype.itemsize >= 4 or self.op.widest.itemsize < 4:
            return False
        outputs = self.op.run(self.op.widened(self.call)).outputs
        return any(y.is_floating_point() and y.itemsize < 4 for y in outputs)

    @cached_property
    def takes_huge_strides(self) -> bool:
        # A simulated device runs the CPU's kernels of torch's own operators.
        is_covered_by_cpu = self.op.is_torchs_own and self.call.on_cpu()
        return not (is_covered_by_cpu or self._copies_storage())

    def _copies_storage(self) -> bool:
        """Return whether it allocates as much as an input's whole storage, gaps included."""
        call = self.call
        spread = {
            slot: dataclasses.replace(
                x, strides=tuple(2 * n for n in x.values.stride()), offset=_PROBE_OFFSET
            )
            for slot, x in call.tensors.items()
            if slot in call.argument_data
        }
        try:
            run = self.op.run(call.with_leaves(spread))
        except Exception:
            return False
        dense = [y for y in run.outputs if y.layout is torch.strided and not run.aliases_input(y)]
        return any(
            y.storage_offset() >= _PROBE_OFFSET
            or (y.numel() > 1 and 1 not in y.stride() and 2 in y.stride())
            for y in dense
        )

    @cached_property
    def calls_custom_operators(self) -> bool:
        if self.op.is_torchs_own:
            return False
        with KernelMode() as mode:
            error_from(self.op.run, self.call)
        return bool(mode.custom_calls)

    @cached_property
    def interpreted_work(self) -> int:
        """The work of Triton's interpreter in one call."""
        return interpreted_work(self.op.run, self.call)

    @cached_property
    def forward_work(self) -> WorkModel:
        return WorkModel.fit(self, self.axes, self.op.run) if self.interpreted_work else WorkModel()

    @cached_property
    def backward_work(self) -> WorkModel:
        """The model for a forward pass and, if there is one, its backward."""
        if not (self.interpreted_work and self.differentiable):
            return self.forward_work

        def run(call: OpCall) -> None:
            outputs, slots = self.op.run(call).outputs, self.differentiable
            forward = ForwardPass(self.op, call, slots, outputs, self.untracked_outputs)
            backward, backward_call = forward.backward()
            backward.run(backward_call)

        return WorkModel.fit(self, self.axes, run)

    @cached_property
    def cost(self) -> work.Cost:
        """What the code of the operator and of its reference costs in one call."""
        return work.measure(self.op, self.call, runs_operator=not self.interpreted_work)

    @cached_property
    def work_per_call(self) -> int:
        """The work of checking one input of about this size, apart from its elements."""
        if self.op.is_torchs_own:
            return work.PER_CALL
        return work.PER_CALL + int(self.cost.work)

    # Its derivatives

    @property
    def has_floating_input_and_output(self) -> bool:
        return bool(self._candidates_for_gradients) and any(
            is_inexact(y.dtype) for y in self.outputs
        )

    @cached_property
    def _candidates_for_gradients(self) -> list[int]:
        call = self.call
        slots = call.inexact_slots()
        return [s for s in slots if s in call.argument_data or call.tensors[s].required_grad]

    @cached_property
    def gradient_refusals(self) -> dict[int, Exception]:
        """For each floating input that the operator gives no gradient, the reason."""
        if not self.has_floating_input_and_output:
            return {}
        slots, found = self._candidates_for_gradients, {}
        if len(slots) > 1:  # One call usually shows that they all have a gradient.
            with contextlib.suppress(Exception):
                gradients = self._gradients(self.op, slots)
                slots = [slot for slot, x in zip(slots, gradients, strict=True) if not x.any()]
        for slot in slots:
            error = error_from(self._gradients, self.op, [slot])
            if error and means_no_gradient(error):
                found[slot] = error
        return found

    def _gradients(
        self, op: OpUnderTest, slots: Sequence[int], dtype: torch.dtype | None = None
    ) -> list[torch.Tensor]:
        backward, call = ForwardPass(op, self.call, slots, self.outputs).backward()
        return backward.run(backward.replace(widest=dtype).widened(call) if dtype else call).outputs

    @cached_property
    def differentiable(self) -> tuple[int, ...]:
        """The slots for which the operator gives a gradient, or crashes in trying to."""
        if not self.has_floating_input_and_output:
            return ()
        return tuple(s for s in self._candidates_for_gradients if s not in self.gradient_refusals)

    @cached_property
    def given_no_gradient(self) -> list[int]:
        """The slots for which its backward returns None, and that the sample does not excuse."""
        tensors = self.call.tensors
        # Only a torch reference can show that an input was not meant to be detached.
        missing = (
            (GradientIsNone, Detached)
            if self.op.torch_reference and self.differentiable
            else GradientIsNone
        )
        names_them = any(tensors[slot].required_grad for slot in self.call.argument_data)
        return [
            slot
            for slot, error in self.gradient_refusals.items()
            if isinstance(error, missing) and not self.op.is_torchs_own
            if tensors[slot].required_grad or not names_them
        ]

    @cached_property
    def untracked_outputs(self) -> list[int]:
        """The outputs, such as running statistics, that are computed outside autograd."""
        if len(self.outputs) < 2 or not self.differentiable:
            return []
        try:
            return ForwardPass(
                self.op, self.call, self.differentiable, self.outputs
            ).untracked_outputs()
        except Exception:
            return []  # The backward pass gets the same error, and reports it.

    @cached_property
    def detached_outputs(self) -> list[int]:
        """The untracked outputs that are results, and that a torch reference does not detach."""
        op, untracked = self.op, self.untracked_outputs
        written = len(op.mutated_slots(self.call)) + len(op.state.op.updated if op.state else ())
        results = [index for index in untracked if index < len(self.outputs) - written]
        if results and op.torch_reference:
            with contextlib.suppress(Exception):
                forward = ForwardPass(op, self.call, self.differentiable, self.outputs)
                return sorted(set(results).intersection(forward.outputs_tracked_by_reference()))
        return results

    @cached_property
    def op_for_gradients(self) -> OpUnderTest:
        """The operator, with a source of true gradients that works for this sample."""
        op, slots = self.op, self.differentiable
        if op.torch_reference:
            forward = ForwardPass(op, self.call, slots, self.outputs, self.untracked_outputs)
            backward, call = forward.backward()
            if backward.expected_or_none(call) is not None:
                return op
            return op.replace(has_reference_gradients=False, widest_for_gradients=self._real_dtype)
        if op.is_torchs_own or op.widest.itemsize <= self._real_dtype.itemsize:
            return op
        # A kernel whose forward works in float64 may still have a backward that does not.
        results: dict[torch.dtype, list[Array]] = {}
        for dtype in dict.fromkeys((torch.float32, op.widest)):
            with contextlib.suppress(Exception):
                results[dtype] = [as_array(x) for x in self._gradients(op, slots, dtype)]
        if len(results) == 2 and not all(map(roughly_equal, *results.values())):
            forward = ForwardPass(op, self.call, slots, self.outputs, self.untracked_outputs)
            if not follows_rounded_tie(forward):
                del results[op.widest]
        return op.replace(widest_for_gradients=[self._real_dtype, *results][-1])

    @property
    def _real_dtype(self) -> torch.dtype:
        dtype = self.call.main_dtype()
        return dtype.to_real() if dtype.is_complex else dtype

    @cached_property
    def why_differentiable_once(self) -> str | None:
        """Why its backward was not written to be differentiated, if it was not."""
        op = self.op
        if not self.differentiable:
            return "it has no first derivative"
        if op.monitor and op.monitor.launches.count:
            return "autograd does not record the Triton kernels that it launches"
        if op.scratch or (op.mutates and self.untracked_outputs):
            return "it overwrites tensors outside autograd"
        forward = ForwardPass(
            op, self.call, self.differentiable, self.outputs, self.untracked_outputs
        )
        try:
            return forward.why_differentiable_once()
        except Exception as error:
            return summarize_error(error)
