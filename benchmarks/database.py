"""Time the import of the operator database, and its checks. Exits with 1 if a target is missed."""

import subprocess
import sys
import time

from targets import check

IMPORT = """
import sys, time, torch
start = time.perf_counter()
from devtest import op_db
print(time.perf_counter() - start, len(op_db))
assert "scipy" not in sys.modules
"""
CHECK = ["-m", "devtest", "check", "--only=operators", "--device=cpu", "--dtype=float32", "-j2"]


def python(*arguments: str) -> str:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def main() -> bool:
    turns = [python("-c", IMPORT).split() for _ in range(7)]
    seconds, entries = min((float(seconds), entries) for seconds, entries in turns)
    results = [check(f"importing {entries} entries, after torch", seconds, at_most=0.15, unit=" s")]
    start = time.perf_counter()
    python(*CHECK)
    seconds = time.perf_counter() - start
    results.append(check("every check in float32, two workers", seconds, at_most=90, unit=" s"))
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
