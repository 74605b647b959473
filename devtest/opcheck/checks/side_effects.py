"""A call writes only to its outputs, and they do not share memory with its inputs."""

from devtest.opcheck import memory
from devtest.opcheck.call import TensorArg
from devtest.opcheck.checks.interface import CallResult, Check
from devtest.opcheck.findings import PASS_NAMES, CheckFailure


class Overruns(Check):
    name = "overruns"
    orders = (0, 1, 2)

    def applies(self, result: CallResult) -> bool:
        return self.name not in result.builder.disabled

    def run(self, result: CallResult) -> str | None:
        for slot, guarded in result.run.inputs.items():
            if guarded.was_overrun():
                text = f"It writes outside the elements of {result.call.names[slot]}."
                raise CheckFailure(self.name, text, only_once=[self.name])
        if not (rerun := result.guarded_rerun):
            return None
        if (tensor := rerun.mode.find_overrun()) is not None:
            text = f"It writes past the end of a tensor that it allocated: {TensorArg.of(tensor)}."
            raise CheckFailure(self.name, text, only_once=[self.name])
        return self.name


class Mutation(Check):
    name = "mutated input"
    orders = (0, 1, 2)

    def run(self, result: CallResult) -> str | None:
        call, disabled = result.call, result.builder.disabled
        writable = result.op.writable_slots(call)
        # The backward call repeats the forward pass, and so repeats what that has changed.
        watched = {
            slot: guarded
            for slot, guarded in result.run.inputs.items()
            if slot not in writable and (self.name, call.parameter(slot)) not in disabled
        }
        if not (slots := [slot for slot, guarded in watched.items() if guarded.was_changed()]):
            return self.name if watched else None
        names = list(dict.fromkeys(map(call.parameter, slots)))
        advice = f"If nothing needs the old contents, pass scratch={names}."
        if not result.order:
            advice += f" If the new contents are a result, pass mutates={names}."
        listed = " and ".join(call.names[slot] for slot in slots)
        text = f"{PASS_NAMES[result.order]} changes {listed}. {advice}"
        raise CheckFailure(self.name, text, only_once=[(self.name, name) for name in names])


class Aliasing(Check):
    name = "aliased input"

    def applies(self, result: CallResult) -> bool:
        # Other arguments can make it the identity, as a probability of 0 does for dropout.
        may_alias = result.op.may_alias or result.derived.scalars
        return not (may_alias or self.name in result.builder.disabled)

    def run(self, result: CallResult) -> str | None:
        run, writable = result.run, result.op.writable_slots(result.call)
        for slot, guarded in run.inputs.items():
            if slot in writable or guarded.was_changed():
                continue
            if any(memory.shares_memory(y, guarded.tensor) for y in run.outputs):
                name = result.call.names[slot]
                text = f"An output shares memory with {name}, although none does on the samples."
                assertion = (
                    "outputs = result if isinstance(result, (tuple, list)) else [result]\n"
                    "used = [y.untyped_storage().data_ptr() for y in outputs if y is not None]\n"
                    f"assert {{{slot}}}.untyped_storage().data_ptr() not in used"
                )
                raise CheckFailure(self.name, text, assertion=assertion, only_once=[self.name])
        return self.name if run.inputs else None
