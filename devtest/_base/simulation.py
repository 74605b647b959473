"""The description of the simulated GPUs, as ``--simulate`` and ``enable_sim`` take it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from devtest.errors import UsageError, suggestion

MAX_GPUS = 8
_BYTES_PER_UNIT = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_FORMS = {
    "gpus": (rf"([1-{MAX_GPUS}])", f"a number from 1 to {MAX_GPUS}"),
    "capability": (r"([5-9]|[12]\d)\.(\d)", "a compute capability such as 9.0"),
    "memory": (r"([1-9]\d{0,8}(?:\.\d{1,9})?) ?([kmgt])i?b", "a size such as 24GB"),
}


class Simulation(NamedTuple):
    """The number of simulated GPUs, and the compute capability and the bytes of each."""

    gpus: int = 2
    capability: tuple[int, int] = (8, 0)
    memory: int = 16 * 2**30

    def __str__(self) -> str:
        """Return the shortest text from which ``parse_simulation`` gives this value."""
        texts = {"gpus": self.gpus, "capability": self._capability_text, "memory": self._size_text}
        changed = [key for key in texts if getattr(self, key) != getattr(Simulation(), key)]
        return f"cuda:{','.join(f'{key}={texts[key]}' for key in changed)}".removesuffix(":")

    def summary(self) -> str:
        """Return the sentences with which every report says that CUDA was simulated."""
        gpus = "1 GPU" if self.gpus == 1 else f"{self.gpus} GPUs"
        return (
            f"CUDA was simulated ({gpus}, capability {self._capability_text}, {self._size_text}). "
            "On it, torch.compile uses aot_eager in place of inductor."
        )

    @property
    def _capability_text(self) -> str:
        return "{}.{}".format(*self.capability)

    @property
    def _size_text(self) -> str:
        unit = next(unit for unit in "gmk" if self.memory % _BYTES_PER_UNIT[unit] == 0)
        return f"{self.memory // _BYTES_PER_UNIT[unit]}{unit.upper()}B"


def summaries_of(texts: Iterable[str]) -> list[str]:
    """Return the ``summary`` of each distinct simulation. An empty text stands for none."""
    return [_summary_of(text) for text in sorted(set(texts)) if text]


def _summary_of(text: str) -> str:
    try:
        return parse_simulation(text, "").summary()
    except UsageError:  # A later release may have written an event with other settings.
        return f"CUDA was simulated ({text})."


def parse_simulation(text: str, source: str) -> Simulation:
    """Parse ``cuda`` or ``cuda:gpus=4,capability=9.0,memory=80GB``, or raise ``UsageError``.

    ``source`` is the flag, variable or function that was given the text.
    """
    device, _, options = (part.strip() for part in text.casefold().partition(":"))
    if device != "cuda":
        raise UsageError(
            f"{source} was given {text!r}, but only cuda can be simulated. "
            "Write cuda, or cuda:gpus=4,capability=9.0,memory=80GB."
        )
    simulation = Simulation()
    for option in filter(str.strip, options.split(",")):
        key, _, value = (part.strip() for part in option.partition("="))
        if key not in _FORMS:
            raise UsageError(
                f"{source} has no setting {key!r}.{suggestion(key, _FORMS)} "
                "It takes gpus, capability and memory, as in cuda:gpus=4,memory=80GB."
            )
        pattern, wanted = _FORMS[key]
        if not (found := re.fullmatch(pattern, value, re.ASCII)):
            raise UsageError(f"In {source}, {key} must be {wanted}, not {value!r}.")
        if key == "gpus":
            simulation = simulation._replace(gpus=int(value))
        elif key == "capability":
            simulation = simulation._replace(capability=(int(found[1]), int(found[2])))
        else:
            size = int(float(found[1]) * _BYTES_PER_UNIT[found[2]])
            simulation = simulation._replace(memory=size - size % 2**10)
    return simulation
