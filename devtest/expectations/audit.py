"""Report the expectations that are out of date, and update them under ``--update-expectations``."""

import os.path
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from devtest._base import events
from devtest._base.events import TestFinished
from devtest._base.fileio import writing
from devtest.errors import UsageError
from devtest.expectations import file_format
from devtest.expectations.file_format import (
    ANY_DEVICE,
    SKIP,
    XFAIL,
    Fields,
    TomlLayout,
    as_list,
    read_text,
)
from devtest.expectations.table import (
    Expectation,
    ExpectationKey,
    ExpectationTable,
    device_in_entries,
    escape_pattern,
    load_table,
    matches,
    path_suffixes,
)

_MAX_ENTRIES_SHOWN = 10
_MAX_REASON_LENGTH = 200
# A test with one of these gets a skip and not an xfail, since it kills its process or its device.
_FATAL_ERROR_TYPES = ("Crash", "Timeout", "DeviceFault")


class ExpectationAudit:
    """A listener that records which entries applied to which tests.

    Args:
        path: The file that ``--expectations`` names, if any. Plug-ins' files are audited too.
        updates: Whether to update that file at the end. It is created if it does not exist.
    """

    def __init__(self, path: str | None, *, updates: bool) -> None:
        if updates and not path:
            raise UsageError("--update-expectations needs a file. Name it with --expectations.")
        self._path_to_update = path if updates else None
        self._text_at_start = _read_or_create(Path(path)) if updates and path else ""
        self._tables = {path: load_table(path)} if path else {}
        self._files: set[str] = set()
        self._file_suffixes: set[str] = set()
        self._devices: set[str] = set()
        self._uses: defaultdict[ExpectationKey, list[tuple[str, bool]]] = defaultdict(list)
        """For each entry, the tests that it applied to, and whether they unexpectedly passed."""
        self._failed: list[TestFinished] = []
        self._ran_everything = True

    def __call__(self, event: events.Event) -> None:
        if type(event) is TestFinished:
            self._devices.add(device_in_entries(event.params.device, event.simulation))
            # A test that passed against an entry needs that one to be removed, and no other added.
            is_stale = any(use.passed for use in event.expectations)
            is_stale &= event.outcome == "unexpected_success"
            if event.outcome in events.FAILING_OUTCOMES and not is_stale:
                self._failed.append(event)
            for use in event.expectations:
                self._uses[use.path, use.kind, use.number].append((event.name, use.passed))
                if use.path not in self._tables:
                    self._tables[use.path] = load_table(use.path, event.params.device)
            self._ran_everything &= event.outcome != "not_run"
        elif type(event) is events.SessionError:
            self._ran_everything = False
        elif type(event) is events.TestsCollected:
            self._files.add(event.file)
            self._file_suffixes |= path_suffixes(event.file)

    def finish(self, *, is_full: bool, has_all_files: bool) -> Iterator[str]:
        """Yield notices about the entries that are out of date, and update the file if asked to.

        Args:
            is_full: Whether the run had no filters and was not stopped. Only then is an entry
                that matched no test reported.
            has_all_files: Whether the run had every test file of the project. If not, only
                the entries for its own files are reported as unmatched.
        """
        for table in self._tables.values():
            found = (entry for device in sorted(self._devices) for entry in table.entries(device))
            entries = list(dict.fromkeys(found))  # An entry may be for any device.
            unmatched = []
            if is_full and self._ran_everything:
                unused = (entry for entry in entries if entry.key not in self._uses)
                unmatched = [entry for entry in unused if has_all_files or self._ran_files(entry)]
            if table.path == self._path_to_update:
                yield from self._update(table, entries, unmatched)
            else:
                passing = list(filter(self._always_passed, entries))
                yield from _notices(table, unmatched, "matches no test of this run")
                yield from _notices(table, passing, "now passes")

    def _ran_files(self, entry: Expectation) -> bool:
        """Return whether the run had a file for each of the entry's ``file`` patterns."""
        if "disabled" in entry.fields and "file" not in entry.fields:  # It is for a whole project.
            return False
        patterns = map(str.strip, as_list(entry.fields.get("file", "*")))
        return all(any(matches(each, name) for name in self._file_suffixes) for each in patterns)

    def _always_passed(self, entry: Expectation) -> bool:
        return entry.key in self._uses and all(passed for _, passed in self._uses[entry.key])

    def _update(
        self, table: ExpectationTable, entries: list[Expectation], unmatched: list[Expectation]
    ) -> Iterator[str]:
        """Remove and narrow the outdated entries, and add one for each new failure."""
        # Remove an unmatched entry only if its `file` was in this run.
        files = set(map(escape_pattern, self._files))
        obsolete = {entry for entry in unmatched if str(entry.fields.get("file")) in files}
        changes: dict[tuple[str, int], Fields | None] = {(e.kind, e.number): None for e in obsolete}
        for entry in entries:
            if entry.kind == XFAIL and entry.fields.get("strict", True):
                uses = self._uses.get(entry.key, ())
                if passing := {escape_pattern(name) for name, passed in uses if passed}:
                    changes[entry.kind, entry.number] = _exclude_tests(entry, passing)
        path = Path(table.path)
        before = read_text(path)
        # Entries are identified by their number, which an edit or another shard may have changed.
        if changes and not before.startswith(self._text_at_start.rstrip()):
            yield f"{path} changed during the run, so no entry is removed or narrowed."
            changes = {}
        needing_entries = sorted(filter(_can_have_entry, self._failed))
        new = []
        for result in needing_entries:
            if _can_be_named(result.name):
                new.append(_new_entry(result, self._unique_suffix(result.file), table.device))
            else:
                yield f"{path}: no entry can name {result.name!r}. Give the test a plainer name."
        after = TomlLayout(before).edit(changes, new)
        kept = [entry for entry in unmatched if entry not in obsolete]
        notices = list(_notices(table, kept, "matches no test"))
        try:
            file_format.parse(after, table.path, needs_device=True)
        except UsageError:
            yield f"{table.path} is unchanged. Write its entries as [[tables]], not inline."
            return
        if after != before:
            file_format.write_text(path, after)
        removed = sum(fields is None for fields in changes.values())
        narrowed = len(changes) - removed
        yield f"{table.path}: {len(new)} added, {removed} removed, {narrowed} narrowed."
        if count := len(self._failed) - len(needing_entries):
            yield f"No entry was added for failures with no device or with a UsageError ({count})."
        yield from notices

    def _unique_suffix(self, file: str) -> str:
        """Return a suffix of the file's path that no other file of the run has."""
        usual = os.path.basename(file) if os.path.isabs(file) else file
        taken = {suffix for other in self._files - {file} for suffix in path_suffixes(other)}
        longer = [suffix for suffix in path_suffixes(file) - taken if len(suffix) >= len(usual)]
        return min(longer, key=len) if usual in taken and longer else usual


def _read_or_create(path: Path) -> str:
    file_format.refuse_python_file(path)
    with writing(path):
        if not path.exists():
            file_format.write_text(path, file_format.EMPTY_FILE)
    return read_text(path)


def _notices(table: ExpectationTable, entries: list[Expectation], problem: str) -> Iterator[str]:
    if not entries:
        return
    layout = TomlLayout(read_text(Path(table.path)))
    for entry in entries[:_MAX_ENTRIES_SHOWN]:
        subject = entry.fields.get("test") or entry.fields.get("op") or entry.reason
        if names := as_list(entry.fields.get("disabled")):
            subject = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
        line = layout.line_of(entry.kind, entry.number)
        yield f"{table.path}:{line}: the {entry.kind} for {subject!r} {problem}."
    if (hidden := len(entries) - _MAX_ENTRIES_SHOWN) > 0:
        yield f"{table.path}: the same is true of {hidden} more entries."


def _exclude_tests(entry: Expectation, patterns: set[str]) -> Fields | None:
    """Return the entry's fields without these tests, or None if it would have no test left."""
    fields, tests = dict(entry.fields), as_list(entry.fields.get("test"))
    remaining = [test for test in tests if test not in patterns]
    if remaining != tests:
        if not remaining:
            return None
        fields["test"] = remaining
    if unless := sorted({*as_list(fields.get("unless")), *patterns.difference(tests)}):
        fields["unless"] = unless
    return fields


def _can_have_entry(result: TestFinished) -> bool:
    if result.simulation and result.params.device == ANY_DEVICE:  # It would apply to a real GPU.
        return False
    return bool(result.params.device) and all(i.type != "UsageError" for i in result.incidents)


def _can_be_named(name: str) -> bool:
    """Return False for a name with surrounding space or a lone surrogate, as no pattern has it."""
    return name == name.strip().encode(errors="replace").decode()


def _new_entry(result: TestFinished, file: str, default_device: str) -> tuple[str, Fields]:
    """Return the kind and the fields of an entry that expects this failure."""
    failures = [incident for incident in result.incidents if incident.outcome != "skipped"]
    is_fatal = any(each.type in _FATAL_ERROR_TYPES or each.device_fault for each in failures)
    fields: Fields = {"file": escape_pattern(file), "test": escape_pattern(result.name)}
    if (device := device_in_entries(result.params.device, result.simulation)) != default_device:
        fields["device"] = device
    if result.outcome == "unexpected_success":  # No entry can lift the test's own expectation.
        return SKIP, fields | {"reason": "It passes here, but its source expects it to fail"}
    if not is_fatal:
        types = sorted({failure.type for failure in failures})
        fields["error"] = f"^{types[0]}:" if len(types) == 1 else f"^({'|'.join(types)}):"
    first_line = next(iter(failures[0].message.strip().splitlines()), "")
    fields["reason"] = f"{failures[0].type}: {first_line}".removesuffix(": ")[:_MAX_REASON_LENGTH]
    return SKIP if is_fatal else XFAIL, fields
