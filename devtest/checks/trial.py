"""The checks of one call, which serve an operator and its backward pass alike."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from devtest.checks.call import Call
from devtest.checks.findings import Check, Report, Symptom
from devtest.checks.judge.fakes import NoFakeKernel, fake_objection
from devtest.checks.judge.oracle import Oracle
from devtest.checks.judge.precision import Precision
from devtest.checks.memory import POISONS, Watcher, same_bits
from devtest.checks.subject import Run, Subject, Truth
from devtest.errors import UsageError

if TYPE_CHECKING:
    from devtest.checks.derive.basis import Basis


class Crash(Exception):
    """The operator raised. ``is_valid`` says whether anyone vouches for the input."""

    def __init__(self, error: Exception, is_valid: bool) -> None:
        super().__init__(error, is_valid)
        self.error, self.is_valid = error, is_valid


@dataclasses.dataclass
class Ledger:
    """What has been checked so far, and which checks do not apply."""

    report: Report
    muted: set[Check] = dataclasses.field(default_factory=set)
    slots: dict[object, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    def count(self, check: Check, judged: bool = True) -> None:
        if judged:
            self.report.checked[check] += 1

    def leave_out(self, what: str, why: str) -> None:
        self.report.not_checked.setdefault(what, why)

    def differentiable(self, basis: "Basis") -> tuple[int, ...]:
        return self.slots[basis]


class Trial:
    outputs: list[torch.Tensor]

    def __init__(
        self,
        subject: Subject,
        call: Call,
        precision: Precision,
        ledger: Ledger,
        topic: Check = Check.VALUES,
        names: Sequence[str] = (),
    ) -> None:
        self.subject, self.call, self.precision, self._ledger = subject, call, precision, ledger
        self._topic, self._names = topic, names

    @property
    def truth(self) -> Truth:
        return self._oracle.truth

    def judge_values(self, is_sample: bool, only_integers: bool = False) -> Symptom | None:
        """Call the operator as a user would. Raise ``Invalid`` if there is no truth to judge by."""
        subject, self._only_integers = self.subject, only_integers
        if subject.ref is not None:  # It goes first, to keep invalid input from the kernel.
            self._oracle = Oracle(subject, self.call, self.precision, self._names)
        try:
            self._first = subject.run(self.call)
            self.outputs = self._first.outputs
            self._copies = [output.cpu().clone() for output in self.outputs]
        except UsageError:
            raise
        except Exception as error:
            vouched = is_sample or subject.ref or subject.valid or subject.accepts(self.call)
            raise Crash(error, bool(vouched)) from None
        if subject.ref is None:
            self._oracle = Oracle(subject, self.call, self.precision, self._names)
        return self._side_effects(self._first) or self._wrong_values()

    def judge_memory(self, with_fake: bool, poison: int) -> Symptom | None:
        """Call it again in poisoned and guarded memory, and check the fake kernels that it used."""
        watched = self._watched(POISONS[poison % 2])
        if watched is None:
            return None
        run, watcher = watched
        self._ledger.count(Check.OVERRUN)
        if self._is_on(Check.OVERRUN) and (tensor := watcher.overrun()) is not None:
            text = f"It writes past the end of a {tensor.dtype} tensor of shape {tuple(tensor.shape)} that it allocated."
            return Symptom(Check.OVERRUN, text)
        if symptom := self._differs_the_second_time(run):
            return symptom
        for custom in watcher.custom_calls[:8] if with_fake and self._is_on(Check.FAKE) else ():
            try:
                if text := fake_objection(custom):
                    return Symptom(Check.FAKE, text)
                self._ledger.count(Check.FAKE)
            except NoFakeKernel as reason:
                self._ledger.leave_out(Check.FAKE, str(reason))
        return None

    def _is_on(self, check: Check) -> bool:
        return check not in self._ledger.muted

    def _wrong_values(self) -> Symptom | None:
        oracle, subject = self._oracle, self.subject
        extra = len(self.outputs) - len(oracle.truth)
        if extra < 0 or extra > len(subject.mutated_slots(self.call)):
            text = f"It returns {len(self.outputs)} outputs, and should return {len(oracle.truth)}."
            return Symptom(self._topic, text)
        text = oracle.objection(self._copies, self._only_integers)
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
        self._ledger.count(self._topic, oracle.has_judged and bool(subject.ref or differs))
        return None

    def _side_effects(self, run: Run) -> Symptom | None:
        names, written = self.call.names, self.subject.mutated_slots(self.call)
        for slot, placed in run.inputs.items():
            if self._is_on(Check.OVERRUN) and placed.was_overrun():
                return Symptom(Check.OVERRUN, f"It writes outside the elements of {names[slot]}.")
            if slot in written:
                continue
            if self._is_on(Check.MUTATION) and placed.was_changed():
                advice = (
                    "" if self._names else f" If it is meant to, pass mutates=[{names[slot]!r}]."
                )
                return Symptom(Check.MUTATION, f"It changes {names[slot]}.{advice}")
            # A gradient may well be its cotangent.
            shared = not self._names and any(shares_memory(y, placed.tensor) for y in run.outputs)
            if shared and self._is_on(Check.ALIASING):
                return Symptom(
                    Check.ALIASING,
                    f"An output shares its memory with {names[slot]}, as on no sample.",
                )
        for check in (Check.MUTATION, Check.ALIASING):
            self._ledger.count(check, self._is_on(check) and bool(run.inputs) and not self._names)
        return None

    def _differs_the_second_time(self, run: Run) -> Symptom | None:
        outputs = [output.cpu() for output in run.outputs]
        judged = self._oracle.has_judged
        self._ledger.count(Check.SECOND_CALL, judged)
        self._ledger.count(Check.UNWRITTEN, judged)
        for index, (first, second) in enumerate(zip(self.outputs, run.outputs, strict=False)):
            if shares_memory(first, second):
                text = f"Output {index} is the buffer that the call before returned, which it overwrites."
                return Symptom(Check.SECOND_CALL, text)
        if _all_same(outputs, self._copies):
            return None
        text = self._oracle.objection(outputs, self._only_integers)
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


_UNWRITTEN = "Its result depends on memory that it allocated and never wrote. "


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (first.numel() and second.numel() and first.layout is second.layout is torch.strided):
        return False
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _all_same(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        same_bits(x.to_dense(), y.to_dense()) for x, y in pairs
    )


def _nans(tensor: torch.Tensor) -> int:
    return int((tensor != tensor).sum())
