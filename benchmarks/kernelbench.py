"""``devtest verify`` on KernelBench: ``kernelbench.py FOLDER [copies] [zeros] [faults]``.

``FOLDER`` has the problems, in ``level1`` and ``level2``. Each candidate is the problem's own file,
followed by a ``ModelNew`` that derives from its ``Model``.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from targets import check

CORES = 2
PASSED, FAILED = 0, 1
COPY = "return super().forward(*inputs)"
ZEROS = "return torch.zeros_like(super().forward(*inputs))"
FAULTS = {
    "right only for positive inputs": "return super().forward(*(x.abs() for x in inputs))",
    "ignores a parameter": """
        parameters = dict(self.named_parameters())
        name = list(parameters)[-1]
        parameters[name] = torch.full_like(parameters[name], name.endswith("weight"))
        self.__class__ = Model
        try:
            return torch.func.functional_call(self, parameters, inputs)
        finally:
            self.__class__ = ModelNew
    """,
    "skips a softmax's maximum": """
        class PlainSoftmax(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function.__name__ != "softmax":
                    return function(*args, **kwargs or {})
                powers = args[0].exp()
                return powers / powers.sum(args[1] if args[1:] else kwargs["dim"], keepdim=True)

        with PlainSoftmax():
            return super().forward(*inputs)
    """,
    "computes in half precision": """
        with torch.autocast(inputs[0].device.type, torch.float16):
            return super().forward(*inputs).to(inputs[0].dtype)
    """,
    "caches a result": """
        key = tuple((x.shape, x.dtype) for x in inputs)
        cache = vars(self).setdefault("cache", {})
        if key not in cache:
            cache[key] = super().forward(*inputs)
        return cache[key].clone()
    """,
}


class Outcome(NamedTuple):
    problem: str
    status: int
    seconds: float
    gibibytes: float


def verify(problem: Path, forward: str) -> Outcome:
    body = textwrap.indent(textwrap.dedent(forward).strip(), " " * 8)
    model = f"class ModelNew(Model):\n    def forward(self, *inputs):\n{body}\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "candidate.py").write_text(f"{problem.read_text()}\n\n{model}")
        command = [sys.executable, "-m", "devtest", "verify", problem, "candidate.py"]
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)  # The peak is that of the largest process.
        process.returncode = os.waitstatus_to_exitcode(status)
    name = f"{problem.parent.name}/{problem.stem}"
    return Outcome(name, process.returncode, time.perf_counter() - start, usage.ru_maxrss / 2**20)


def verify_all(problems: list[Path], forward: str, expected: int) -> list[Outcome]:
    """Return the outcomes that have the expected status, and print the others."""
    with ThreadPoolExecutor(CORES) as pool:
        outcomes = list(pool.map(lambda problem: verify(problem, forward), problems))
    for outcome in outcomes:
        if outcome.status != expected:
            print(f"{outcome.problem} ended with status {outcome.status}")
    return [outcome for outcome in outcomes if outcome.status == expected]


def copies(problems: list[Path]) -> Iterator[bool]:
    cleared = verify_all(problems, COPY, PASSED)
    seconds = [outcome.seconds for outcome in cleared]
    yield check(f"copies cleared, of {len(problems)}", len(cleared), at_least=190, unit="")
    yield check("the slowest", max(seconds), at_most=60, unit=" s")
    yield check("the largest", max(x.gibibytes for x in cleared), at_most=4, unit=" GiB")
    print(f"The median is {statistics.median(seconds):.1f} s.")


def zeros(problems: list[Path]) -> Iterator[bool]:
    rejected = verify_all(problems, ZEROS, FAILED)
    # The result of two problems is always zero.
    yield check(f"zeros rejected, of {len(problems)}", len(rejected), at_least=198, unit="")


def faults(problems: list[Path]) -> Iterator[bool]:
    sources = {path: path.read_text() for path in problems if path.parent.name == "level2"}
    with_softmax = [path for path, source in sources.items() if "softmax(" in source]
    # A softmax of clamped values is right without its maximum.
    unbounded = [path for path in with_softmax if "clamp(" not in sources[path]]
    for name, forward in FAULTS.items():
        chosen = unbounded if "softmax" in name else with_softmax
        rejected = verify_all(chosen, forward, FAILED)
        yield check(f"{name}, of {len(chosen)}", len(rejected), at_least=len(chosen), unit="")


def main() -> None:
    folder, *names = sys.argv[1:]
    problems = sorted(Path(folder).resolve().glob("level[12]/*.py"))
    parts = {part.__name__: part for part in (copies, zeros, faults)}
    met = [result for name in names or parts for result in parts[name](problems)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
