"""Time pytest on devtest and on torch's framework. Exits with 1 if a target is missed.

torch's framework runs without devtest's plugin. Each time is the best of several turns.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import PICKED, commands
from targets import check

WITHOUT_PLUGIN = ["-p", "no:devtest"]


def best_times(name: str, contenders: list[list[str]], tests: int, turns: int) -> list[float]:
    def seconds(arguments: list[str]) -> float:
        folder = Path(arguments[0].partition("::")[0]).parent
        command = [sys.executable, "-m", "pytest", "-q", *arguments]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        assert f"\n{tests} passed" in done.stdout, done.stdout[-500:]
        return time.perf_counter() - start

    rounds = [[seconds(arguments) for arguments in contenders] for _ in range(turns)]
    times = [min(column) for column in zip(*rounds, strict=True)]
    print(f"{name}: {times[0]:.2f} s against {times[1]:.2f} s")
    return times


def main(folder: Path) -> bool:
    plain = folder / "test_plain.py"
    plain.write_text("def test(): pass\n")
    contenders = [[str(plain)], [str(plain), *WITHOUT_PLUGIN]]
    ours, bare = best_times("no devtest test, with and without the plugin", contenders, 1, turns=15)
    results = [check("  slow-down", ours / bare, at_most=1.1)]
    picked = "::" + PICKED.replace(".", "::")
    for name, templates, choice, tests, target in (
        ("10,000 tests", 50, "", 10_000, 1),
        ("one test out of 40,000", 200, picked, 1, 3),
    ):
        [own], [peers] = commands(folder, templates, 50)
        contenders = [[own + choice], [peers + choice, *WITHOUT_PLUGIN]]
        ours, peer = best_times(
            f"{name}, devtest and torch's framework", contenders, tests, turns=3
        )
        results.append(check("  speed-up", peer / ours, at_least=target))
    return all(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
