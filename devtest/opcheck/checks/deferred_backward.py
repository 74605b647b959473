"""A gradient is still right if something happens between the forward pass and the backward.

A layer is usually called again before its backward runs, which breaks a kernel that keeps its state
in a shared buffer. And if an input is changed in place meanwhile, autograd must notice. With
``retain_graph``, the backward itself runs twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

from devtest._base.call_journal import ProcessCrash
from devtest.opcheck.backward import Interlude
from devtest.opcheck.call import to_64_bits
from devtest.opcheck.checks.interface import CallResult, Check, OpCrash, cpu_copies
from devtest.opcheck.findings import CheckFailure
from devtest.opcheck.refusals import is_refusal
from devtest.opinfo.calls import summarize_error

_SAMPLES = 2


class DeferredBackward(Check):
    name = "deferred backward"
    orders = (1,)

    def applies(self, result: CallResult) -> bool:
        sample = result.derived.sample
        if sample.op.is_torchs_own or result.op.is_random or self.name in result.builder.disabled:
            return False
        if sample.interpreted_work and result.builder.report.checked[self.name] >= _SAMPLES:
            return False  # Further dtypes would take the interpreter too long.
        return result.is_plain_sample and sample.number < _SAMPLES and not sample.is_huge

    def run(self, result: CallResult) -> str | None:
        forward = result.forward
        assert forward
        op, call = forward.op, forward.call
        written = op.writable_slots(call)
        slots = [s for s in result.derived.sample.unstructured_floats if s not in written]
        other = call.with_values(
            {s: (to_64_bits(call.data[s]) / 2).to(call.data[s].dtype) for s in slots}
        )
        if not (slots and op.accepts(other)):
            return None

        was_called_again = False

        def call_again(leaves: Sequence[Any], backward: Callable[[], object]) -> None:
            nonlocal was_called_again
            op.apply(other, op.guarded_arguments(other, forward.grad_slots)[0])
            was_called_again = True

        def change_inputs(leaves: Sequence[Any], backward: Callable[[], object]) -> None:
            for slot in slots:
                leaves[slot].detach().copy_(other.data[slot])

        when = "it is called again before the backward"
        error = self._compare(result, call_again, when)
        if error and was_called_again and not is_refusal(error):
            text = f"Its backward fails if {when}: {summarize_error(error)}"
            raise CheckFailure(self.name, text, only_once=[self.name])
        # After the next two, an error is how autograd says that it has noticed.
        if all(0 not in (call.tensors[slot].strides or ()) for slot in slots):
            when = "an input that `save_for_backward` did not get is changed before the backward"
            self._compare(result, change_inputs, when)
        if not op.scratch:
            self._compare(result, lambda _, backward: backward(), "its backward has run before")
        return None if error else self.name

    def _compare(self, result: CallResult, interlude: Interlude, when: str) -> Exception | None:
        """Raise ``CheckFailure`` for a wrong gradient. Return the error if there is no gradient."""
        assert result.forward
        backward, _ = result.forward._replace(interlude=interlude).backward()
        try:
            gradients = cpu_copies(backward.run(result.call))
        except ProcessCrash as crash:
            raise OpCrash(crash, result) from None
        except Exception as error:
            return error
        if mismatch := result.find_mismatch(gradients):
            text = f"Its gradient is wrong if {when}. {mismatch}"
            raise CheckFailure(self.name, text, only_once=[self.name])
        return None
