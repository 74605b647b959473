"""The checks of one call, which serve an operator and its backward pass alike."""

from collections.abc import Sequence

import torch

from devtest.errors import UsageError
from devtest.numerics.error_models import KernelTolerance
from devtest.opcheck.call import Call, Operand
from devtest.opcheck.findings import Check, Ledger, Symptom
from devtest.opcheck.memory import POISONS, Watcher, same_bits, shares_memory
from devtest.opcheck.operator import OpUnderTest, Run, Truth, without_last_nones
from devtest.opcheck.oracle.fakes import NoFakeKernel, fake_objection
from devtest.opcheck.oracle.oracle import Oracle
from devtest.opcheck.oracle.twin import difference_from_cpu

_UNWRITTEN = "Its result depends on memory that it allocated and never wrote. "


class Crash(Exception):
    """The operator raised. ``is_valid`` says whether anyone vouches for the input."""

    def __init__(self, error: Exception, is_valid: bool) -> None:
        super().__init__(error, is_valid)
        self.error, self.is_valid = error, is_valid


class Trial:
    """One call, made as a user would make it. It raises ``Invalid`` if there is no truth for it."""

    def __init__(
        self,
        subject: OpUnderTest,
        call: Call,
        precision: KernelTolerance,
        ledger: Ledger,
        is_vouched_for: bool,
        topic: Check = Check.VALUES,
        names: Sequence[str] = (),
    ) -> None:
        self.subject, self.call, self.precision = subject, call, precision
        self._ledger, self._topic = ledger, topic
        # A reference goes first, to keep invalid input from the kernel.
        oracle = Oracle(subject, call, precision, names) if subject.ref else None
        try:
            self._first = subject.run(call)
            self.outputs = self._first.outputs
            self._copies = [output.cpu().clone() for output in self.outputs]
        except UsageError:
            raise
        except Exception as error:
            is_valid = is_vouched_for or subject.ref or subject.valid or subject.accepts(call)
            raise Crash(error, bool(is_valid)) from None
        self._oracle = oracle or Oracle(subject, call, precision, names)

    @property
    def truth(self) -> Truth:
        return self._oracle.truth

    def judge_values(self) -> Symptom | None:
        return self._side_effects() or self._wrong_values()

    def judge_by_cpu(self) -> Symptom | None:
        text = difference_from_cpu(self.subject, self.call, self._first)
        return Symptom(Check.VALUES, text) if text else None

    def judge_in_training(self, slots: Sequence[int]) -> Symptom | None:
        """A kernel often takes another path when it must save something for its backward."""
        try:
            with torch.enable_grad():
                outputs = [y.cpu() for y in self.subject.run(self.call, tracked=slots).outputs]
        except Exception:
            return None  # The backward pass meets the same error, and reports it.
        if _all_same(outputs, self._copies) or not (text := self._oracle.objection(outputs)):
            return None
        return Symptom(Check.VALUES, f"It is right only while no input requires grad. {text}")

    def judge_memory(self, with_fake: bool, poison: int) -> Symptom | None:
        """Call it again in poisoned and guarded memory, and check the fake kernels that it used."""
        watched = self._watched(POISONS[poison % 2]) if self.subject.is_repeatable else None
        if watched is None:
            return None
        run, watcher = watched
        self._ledger.count(Check.OVERRUN)
        if self._is_on(Check.OVERRUN) and (tensor := watcher.overrun()) is not None:
            text = f"It writes past the end of a tensor that it allocated: {Operand.of(tensor)}."
            return Symptom(Check.OVERRUN, text)
        if symptom := self._differs_the_second_time(run):
            return symptom
        for custom in watcher.custom_calls[:8] if with_fake and self._is_on(Check.FAKE) else ():
            try:
                if objection := fake_objection(custom):
                    return Symptom(Check.FAKE, objection)
                self._ledger.count(Check.FAKE)
            except NoFakeKernel as reason:
                self._ledger.leave_out(Check.FAKE, str(reason))
        return None

    def _is_on(self, check: Check) -> bool:
        return check not in self._ledger.muted

    def _wrong_values(self) -> Symptom | None:
        oracle, subject = self._oracle, self.subject
        extra, written = len(self.outputs) - len(oracle.truth), subject.mutated_slots(self.call)
        least = len(without_last_nones(oracle.truth)) - len(written)
        if len(self.outputs) < max(least, 1) <= len(oracle.truth) or extra > len(written):
            counts = f"{len(self.outputs)} outputs, and should return {len(oracle.truth)}"
            return Symptom(self._topic, f"It returns {counts}.")
        if extra > 0:
            self._ledger.leave_out("what it writes to its arguments", "the reference does not say")
        text = oracle.objection(self._copies)
        if oracle.has_excused_ties:
            self._ledger.leave_out("ties", "it breaks them in another way than the reference")
        if text:
            return (
                Symptom(Check.UNWRITTEN, _UNWRITTEN + text)
                if self._follows_poison()
                else Symptom(self._topic, text)
            )
        # The operator in its widest dtype, on contiguous input, is merely equal to itself.
        operands = [x for _, x in self.call.operands()]
        differs = any(
            x.strides or x.offset or (x.is_inexact and x.values.dtype is not subject.widest)
            for x in operands
        )
        is_independent = bool(subject.verify) or not subject.is_its_own_truth
        self._ledger.count(self._topic, oracle.has_judged and (is_independent or differs))
        return None

    def _side_effects(self) -> Symptom | None:
        run, written = self._first, self.subject.mutated_slots(self.call)
        minds_aliases = self._is_on(Check.ALIASING) and not self.subject.may_alias
        for slot, placed in run.inputs.items():
            name = self.call.names[slot]
            if self._is_on(Check.OVERRUN) and placed.was_overrun():
                return Symptom(Check.OVERRUN, f"It writes outside the elements of {name}.")
            if slot in written:
                continue
            if self._is_on(Check.MUTATION) and placed.was_changed():
                if self._topic is not Check.VALUES:
                    return Symptom(Check.MUTATION, f"Its backward changes {name}.")
                advice = f"If it is meant to, pass mutates=[{name.partition('[')[0]!r}]."
                return Symptom(Check.MUTATION, f"It changes {name}. {advice}")
            if minds_aliases and any(shares_memory(y, placed.tensor) for y in run.outputs):
                text = f"An output shares its memory with {name}, which it does on no sample."
                return Symptom(Check.ALIASING, text)
        self._ledger.count(Check.MUTATION, self._is_on(Check.MUTATION) and bool(run.inputs))
        self._ledger.count(Check.ALIASING, minds_aliases and bool(run.inputs))
        return None

    def _differs_the_second_time(self, run: Run) -> Symptom | None:
        outputs = [output.cpu() for output in run.outputs]
        judged = self._oracle.has_judged and self._topic is Check.VALUES
        self._ledger.count(Check.SECOND_CALL, judged)
        self._ledger.count(Check.UNWRITTEN, judged)
        for index, (first, second) in enumerate(zip(self.outputs, run.outputs, strict=False)):
            if shares_memory(first, second):
                reuse = f"Output {index} is the same buffer that the call before returned."
                return Symptom(Check.SECOND_CALL, reuse)
        if _all_same(outputs, self._copies):
            return None
        text = self._oracle.objection(outputs)
        has_more_nans = any(
            _nans(y) > _nans(x) for x, y in zip(self._copies, outputs, strict=False)
        )
        if (text or has_more_nans) and self._follows_poison():
            return Symptom(Check.UNWRITTEN, _UNWRITTEN + (text or ""))
        return (
            Symptom(Check.SECOND_CALL, f"The first call is right, and the second is not. {text}")
            if text
            else None
        )

    def _follows_poison(self) -> bool:
        """Say whether the outputs repeat under one poison, and change under another."""
        runs = [self._watched(poison) for poison in (*POISONS, POISONS[1])]
        if None in runs:
            return False
        first, second, third = ([y.cpu().clone() for y in each[0].outputs] for each in runs if each)
        return not _all_same(first, second) and _all_same(second, third)

    def _watched(self, poison: float) -> tuple[Run, Watcher] | None:
        watcher = Watcher(poison)
        try:
            return self.subject.run(self.call, watcher), watcher
        except Exception as error:
            try:
                self.subject.run(self.call)
            except Exception as again:
                raise Crash(again, is_valid=True) from None
            self._ledger.leave_out(
                Check.UNWRITTEN, f"it cannot run in poisoned memory: {error!r:.200}"
            )
            return None


def _all_same(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        same_bits(x.to_dense(), y.to_dense()) for x, y in pairs
    )


def _nans(tensor: torch.Tensor) -> int:
    return int((tensor != tensor).sum())
