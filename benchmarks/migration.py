"""``devtest migrate`` on real projects: do the same tests exist afterwards, and end the same way?

Each checkout is copied, and the copy is migrated. What its tests import must be installed, or be
stubbed on ``PYTHONPATH``. What is measured before the migration is kept in the work folder, so a
later run measures only the migrated side. Delete that folder if torch or the stubs change.
"""

import argparse
import contextlib
import hashlib
import os
import pickle
import shutil
import sys
import unittest
from collections import Counter, defaultdict
from pathlib import Path

from targets import check

from devtest._base.fileio import remove_bytecode
from devtest.migrate import names
from devtest.migrate.check import PRELOAD, affected_files, collect_all, compare
from devtest.migrate.fork_pool import ForkPool
from devtest.migrate.inventory import RUNS, CollectionRequest
from devtest.migrate.rewrite import plan_migration

TORCHS_FRAMEWORK = [
    f"{names.FRAMEWORK}.{name}" for name in ("common_utils", "common_device_type", "common_cuda")
]
SET_ASIDE = {
    "TorchScript": "jit_utils common_jit jit_metaprogramming_utils torchbind_impls "
    "common_utils.GRAPH_EXECUTOR common_utils.ProfilingMode common_utils.enable_profiling_mode "
    "common_utils.enable_profiling_mode_for_profiling_tests",
    "eager quantization": "common_quantization common_quantized quantization_torch_package_models",
}
"""The parts of torch's framework that devtest does not mean to replace."""
TURN = 8
"""How many tests the sample takes from a file at a time. Loading the file costs more than they."""
SHOWN = 10
"""How many lines are printed for one file."""


# Which files need torch's framework


def set_aside_for(change):
    """Return which of the expected reasons keeps a file on torch's framework, if any does."""
    if any(" patches torch's " in why or " is patched: " in why for why in change.kept.values()):
        return "a vendor's patch"
    short = [names.short_name(dotted) for dotted in change.kept]
    for label, parts in SET_ASIDE.items():
        if any(names.is_within(name, *parts.split()) for name in short):
            return label
    is_database = any(name.rpartition(".")[2] in names.OPERATOR_DATABASES for name in short)
    return "op_db" if is_database else None


def causes_of(change):
    """Return the names that devtest lacks, or else the other reasons for which a file stays."""
    lacking = {names.short_name(x) for x, why in change.kept.items() if "no counterpart" in why}
    return lacking or {f"({why})" for why in list(change.kept.values())[:1]} or {"(a string)"}


def report_share(plan):
    """Print what holds files back. Return the number that are free, and the number that count."""
    aside = Counter(filter(None, map(set_aside_for, plan.changes)))
    counted = [change for change in plan.changes if not set_aside_for(change)]
    held = [causes_of(change) for change in counted if change.needs_framework]
    free = len(counted) - len(held)
    print(f"{len(plan.changes)} files use torch's framework. Set aside: {dict(aside)}.")
    print(f"Of the other {len(counted)}, {free} need none of it.")
    freed = (change.after for change in counted if not change.needs_framework)
    derived = sum(any(x.encode() in text for x in names.DERIVED_MODULES) for text in freed)
    print(f"{derived} of those still load it through the test_case module of dynamo or inductor.")
    print("What holds the rest back:")
    alone = Counter(cause for causes in held if len(causes) == 1 for cause in causes)
    ranking = Counter(cause for causes in held for cause in sorted(causes))
    for cause in sorted(ranking, key=lambda cause: (-ranking[cause], -alone[cause]))[:40]:
        print(f"  {ranking[cause]:3} files, {alone[cause]:2} of them for this alone: {cause}")
    return free, len(counted)


# Running a sample, in forks


def choose_sample(inventories, size, seed):
    """Take tests that are not known to be skipped, from each file in turn."""

    def rank(*key):  # Unlike a shuffle, this keeps most of the sample when a file is added.
        return hashlib.sha256(repr((seed, *key)).encode()).digest()

    turns = []
    for path, inventory in inventories.items():
        tests = sorted((x for x, state in inventory.states.items() if state == RUNS), key=rank)
        turns += [(i // TURN, rank(path.name), path, name) for i, name in enumerate(tests)]
    sample = defaultdict(list)
    for *_, path, name in sorted(turns)[:size]:
        sample[path].append(name)
    return dict(sample)


class Outcomes(unittest.TestResult):
    """Records how tests end. It is also the plugin that selects and records them under pytest."""

    def __init__(self, wanted):
        super().__init__()
        self.wanted, self.seen, self.current = wanted, {}, None

    def note(self, outcome, detail=""):
        if self.seen.get(self.current, ("",))[0] != "failed":
            self.seen[self.current] = outcome, " ".join(str(detail).split())[:300]

    def addSuccess(self, test):
        self.note("passed")

    def addSkip(self, test, reason):
        self.note("skipped", reason)

    def addExpectedFailure(self, test, err):
        self.note("failed as expected")

    def addUnexpectedSuccess(self, test):
        self.note("failed", "unexpected success")

    def addError(self, test, err):
        self.note("failed", repr(err[1]))

    addFailure = addError

    def addSubTest(self, test, subtest, err):
        if err:
            self.addError(test, err)

    def pytest_collection_modifyitems(self, items):
        from devtest.migrate.pytest_collector import name_of

        items[:] = [item for item in items if name_of(item) in self.wanted]

    def pytest_runtest_protocol(self, item):
        from devtest.migrate.pytest_collector import name_of

        self.current = name_of(item)

    def pytest_runtest_logreport(self, report):
        if hasattr(report, "wasxfail"):
            self.note("failed as expected")
        elif report.when == "call" or not report.passed:
            self.note(report.outcome, report.longreprtext[-300:])


def run_tests(argument, pipe):
    """In a fork, run some tests of one file as its project would."""
    import pytest

    from devtest.migrate import collector

    request, wanted = argument
    collector.prepare_process(request.path)
    outcomes = Outcomes(wanted)
    if collector.needs_pytest(request):
        pytest.main([str(request.path), "--assert=plain", "--tb=line"], [outcomes])
    else:
        for item in collector.load_tests(request.path):
            if item.name in wanted:
                outcomes.current = item.name
                unittest.TestSuite([item.runnable or item.cls(item.method)]).run(Forward(outcomes))
    pipe.send(outcomes.seen)


class Forward(unittest.TestResult):
    """A new result for each test, so that the suite sets up and tears down the test's class."""

    def __init__(self, outcomes):
        super().__init__()
        reports = (name for name in vars(Outcomes) if name.startswith("add"))
        vars(self).update({name: getattr(outcomes, name) for name in reports})


# One side: the copy before it is migrated, or after


class Side:
    """Collects and runs files. With a ``cache`` file, it does each thing only once."""

    def __init__(self, options, preload, cache=None):
        self.pool = ForkPool([*PRELOAD, *preload], options.jobs, options.timeout)
        self.cache = cache
        known = pickle.loads(cache.read_bytes()) if cache and cache.exists() else {}
        # A timeout may be due to a busy machine, so that work is tried again.
        self.known = {
            key: value for key, value in known.items() if "did not finish" not in value[1]
        }

    def remember(self, results):
        self.known |= results
        if self.cache:
            self.cache.with_suffix(".new").write_bytes(pickle.dumps(self.known))
            self.cache.with_suffix(".new").replace(self.cache)

    def collect(self, paths):
        new = [path for path in paths if path not in self.known]
        requests = map(CollectionRequest.for_file, new)
        for path, inventory in zip(new, collect_all(self.pool, requests), strict=True):
            self.remember({path: inventory})
        return {path: self.known[path] for path in paths}

    def run(self, sample):
        new = {p: [x for x in tests if (p, x) not in self.known] for p, tests in sample.items()}
        batches = [(CollectionRequest.for_file(p), tests) for p, tests in new.items() if tests]
        answers = self.pool.map("migration:run_tests", batches)
        for (request, tests), answer in zip(batches, answers, strict=True):
            if isinstance(answer, str):
                answer = dict.fromkeys(tests, ("unfinished", f"its process {answer}"))
            self.remember({(request.path, x): answer.get(x, ("not run", "")) for x in tests})
        return {(p, name): self.known[p, name] for p, tests in sample.items() for name in tests}

    def close(self):
        self.pool.close()


def report_names(before, after):
    verdicts = [compare(path, before[path], after[path]) for path in after]
    for verdict in verdicts:
        for line in verdict.differences[:SHOWN]:
            print(f"  {os.path.relpath(verdict.path)}: {line[:250]}")
        if len(verdict.differences) > SHOWN:
            print(f"  ... and {len(verdict.differences) - SHOWN} more in that file")
    errors = Counter(each.error[:110] for each in before.values() if each.error)
    for error, count in errors.most_common(SHOWN):
        print(f"  {count} not checked: {error}")
    checked = [verdict for verdict in verdicts if not verdict.why_not_checked]
    differences = sum(len(verdict.differences) for verdict in checked)
    print(
        f"{len(before)} files are affected. {errors.total()} cannot be collected as they are, and "
        f"{len(verdicts) - len(checked)} have no test here. The other {len(checked)} have "
        f"{sum(verdict.compared for verdict in checked)} tests, with {differences} differences."
    )
    return differences


def report_outcomes(before, after):
    """Print each difference. A test that did not end before the migration proves nothing."""
    ended = [
        key for key, (outcome, _) in before.items() if outcome not in ("unfinished", "not run")
    ]
    differing = [key for key in ended if before[key][0] != after[key][0]]
    for path, name in differing:
        print(f"  {os.path.relpath(path)}: {name}: {before[path, name]} -> {after[path, name]}")
    distributed = [key for key in ended if "distributed" in key[0].read_text()]
    print(
        f"Sampled {len(before)} tests of {len({path for path, _ in before})} files. Before: "
        f"{dict(Counter(outcome for outcome, _ in before.values()))}. Compared: {len(ended)}, of "
        f"which {len(distributed)} are in files that use torch.distributed."
    )
    return len(differing)


def measure(checkout, options):
    """Return the counts for one checkout: free files, counted files, and the two differences."""
    copy, cache = options.work / checkout.name, options.work / f"{checkout.name}.pickle"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(checkout, copy, symlinks=True)
    print(f"\n== {checkout.name}", flush=True)
    with contextlib.chdir(copy):
        plan = plan_migration(["."])
        free, counted = report_share(plan)
        if options.static:
            return free, counted, 0, 0
        paths = [path for path in affected_files(plan) if options.only in str(path)]
        with contextlib.closing(Side(options, TORCHS_FRAMEWORK, cache)) as side:
            before = side.collect(paths)
            sample = choose_sample(before, options.sample, options.seed)
            outcomes = side.run(sample)
        for path, data in plan.rewritten.items():
            path.write_bytes(data)
            remove_bytecode(path)
        with contextlib.closing(Side(options, ())) as side:
            changes = report_names(before, side.collect([x for x in paths if not before[x].error]))
            return free, counted, changes, report_outcomes(outcomes, side.run(sample))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkouts", nargs="+", metavar="CHECKOUT", type=lambda x: Path(x).resolve()
    )
    parser.add_argument("--work", type=lambda x: Path(x).resolve(), default="build/migration")
    parser.add_argument("--sample", type=int, default=750, help="tests to run from each checkout")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="take only the files whose path contains this")
    parser.add_argument("--static", action="store_true", help="report the share, and run nothing")
    parser.add_argument("-j", "--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one file")
    options = parser.parse_args()
    results = [measure(checkout, options) for checkout in options.checkouts]
    free, counted, changed, differing = map(sum, zip(*results, strict=True))
    print()
    met = [
        check("files that need none of the framework", 100 * free / counted, at_least=90, unit="%")
    ]
    if not options.static:
        met.append(
            check("tests that appear, vanish or change their skip", changed, at_most=0, unit="")
        )
        met.append(check("sampled tests that end otherwise", differing, at_most=0, unit=""))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
