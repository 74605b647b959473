"""An autotuned Triton kernel is right in each configuration, and in the call that tunes it."""

from devtest.opcheck.checks.interface import CallResult, Check, OpCrash
from devtest.opcheck.findings import CheckFailure

_MAX_ELEMENTS = 2**16


class Autotuning(Check):
    name = "autotuning"
    orders = (0, 1)

    def applies(self, result: CallResult) -> bool:
        monitor, derived = result.op.monitor, result.derived
        if not (monitor and monitor.launches.configurations > 1 and result.is_repeatable):
            return False
        is_resized = bool(derived.sizes) and result.call.count_elements() <= _MAX_ELEMENTS
        return is_resized or (result.is_plain_sample and result.order == derived.order)

    def run(self, result: CallResult) -> str | None:
        assert result.op.monitor
        launches, derived = result.op.monitor.launches, result.derived
        others = range(1, launches.configurations)
        # The first configuration has just run. Derived inputs take turns with the others.
        is_first = result.is_sample and not derived.sample.number
        turn = derived.seed + derived.sample.number
        choices = [*others, None] if is_first else [others[turn % len(others)]]
        for choice in choices:
            with launches.choosing(choice):
                try:
                    outputs = result.rerun()
                except OpCrash as crash:
                    crash.error.add_note(_describe(choice, launches.chosen))
                    raise
            if mismatch := result.find_mismatch(outputs):
                raise CheckFailure(self.name, f"{_describe(choice, launches.chosen)} {mismatch}")
        return self.name


def _describe(choice: int | None, configurations: list[str]) -> str:
    if choice is None:
        return (
            "It fails in the call that tunes it, which launches the kernel several times. "
            "It may need `reset_to_zero` or `restore_value`."
        )
    return f"It fails with the configuration {' and '.join(configurations)}."
