"""What a run has to say about its expectations: which are out of date, and what they should be."""

import codecs
import os.path
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from devtest._base.events import Event, ExpectationUse, SessionError, TestFinished, TestsCollected
from devtest._base.fileio import WriteError, write_atomically, writing
from devtest.errors import UsageError
from devtest.expectations.file_format import SKIP, VERSION, XFAIL, Fields, edited, parse, read_text
from devtest.expectations.table import (
    Expectation,
    ExpectationKey,
    ExpectationTable,
    Patterns,
    as_list,
    load_table,
    path_suffixes,
    pattern_for,
)

_MOST_SHOWN = 10
_LONGEST_REASON = 200
# Such a test must not run at all, since it takes its process or its device with it.
_FATAL = ("Crash", "Timeout", "DeviceFault")


class ExpectationAudit:
    """Listens to a run. ``path`` is the file that the user named, if any."""

    def __init__(self, path: str | None, *, updates: bool) -> None:
        if updates and not path:
            raise UsageError("--update-expectations needs a file. Name it with --expectations.")
        self._data_at_start = _prepare(Path(path)) if updates and path else b""
        self._path, self._updates = path, updates
        self._tables = {path: load_table(path)} if path else {}
        self._files: set[str] = set()
        self._endings: set[str] = set()
        self._devices: set[str] = set()
        self._uses: defaultdict[ExpectationKey, list[tuple[TestFinished, ExpectationUse]]] = (
            defaultdict(list)
        )
        self._red: list[TestFinished] = []
        self._is_whole = True

    def __call__(self, event: Event) -> None:
        if type(event) is TestFinished:
            self._devices.add(event.facets.device)
            if event.outcome in ("failed", "error"):
                self._red.append(event)
            for use in event.expectations:
                self._uses[use.path, use.kind, use.number].append((event, use))
                if use.path not in self._tables:
                    self._tables[use.path] = load_table(use.path, event.facets.device)
            self._is_whole &= event.outcome != "not_run"
        elif type(event) is SessionError:
            self._is_whole = False
        elif type(event) is TestsCollected:
            self._files.add(event.file)
            self._endings |= path_suffixes(event.file)

    def conclude(self, *, is_full: bool, has_all_files: bool) -> Iterator[str]:
        """Yield remarks, and update the file if asked.

        Only a run that ``is_full``, unfiltered and finished, shows that an entry matches nothing.
        """
        is_full &= self._is_whole
        for table in self._tables.values():
            entries = [e for device in sorted(self._devices) for e in table.entries(device)]
            idle = [
                entry
                for entry in entries
                if is_full and entry.key not in self._uses and (has_all_files or self._ran(entry))
            ]
            if self._updates and table.path == self._path:
                yield from self._update(table, entries, idle)
                continue
            passing = [e for e in entries if (uses := self._uses.get(e.key)) and _all_pass(uses)]
            yield from _remarks(table, idle, "matches no test of this run")
            yield from _remarks(table, passing, "now passes")

    def _ran(self, entry: Expectation) -> bool:
        patterns = as_list(entry.fields.get("file", "*"))
        return all(Patterns(pattern).match(self._endings) for pattern in patterns)

    def _update(
        self, table: ExpectationTable, entries: list[Expectation], idle: list[Expectation]
    ) -> Iterator[str]:
        # Any other idle entry may be meant for a file that this run did not have.
        files = set(map(pattern_for, self._files))
        gone = {entry.key for entry in idle if str(entry.fields.get("file")) in files}
        changes: dict[tuple[str, int], Fields | None] = {key[1:]: None for key in gone}
        for entry in entries:
            if entry.kind == XFAIL and entry.fields.get("strict", True):
                uses = self._uses.get(entry.key, ())
                if missed := {pattern_for(result.name) for result, use in uses if use.passed}:
                    changes[entry.kind, entry.number] = _without(entry, missed)
        path = Path(table.path)
        before = read_text(path)
        data = path.read_bytes()
        # Entries are known by their number, which an edit or another shard may have changed.
        if changes and not data.startswith(self._data_at_start.rstrip()):
            yield f"{path} changed during the run, so no entry is removed or narrowed."
            changes = {}
        excusable = [result for result in self._red if _can_be_expected(result)]
        new = []
        for result in sorted(excusable):
            if _can_be_named(result.name):
                new.append(_entry_for(result, self._name_of(result.file), table.device))
            else:
                yield f"{path}: no entry can name {result.name!r}. Give the test a plainer name."
        after = edited(before, changes, new)
        remarks = list(_remarks(table, [e for e in idle if e.key not in gone], "matches no test"))
        try:
            parse(after, table.path, needs_device=True)
        except UsageError:
            yield f"{table.path} is unchanged. Write its entries as [[tables]], not inline."
            return
        if after != before:
            encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
            write_atomically(path, after.encode(encoding))
        removed = sum(fields is None for fields in changes.values())
        narrowed = len(changes) - removed
        yield f"{table.path}: {len(new)} added, {removed} removed, {narrowed} narrowed."
        if left := len(self._red) - len(excusable):
            yield f"{left} failed without a device or through a misuse, which no entry excuses."
        yield from remarks

    def _name_of(self, file: str) -> str:
        """Return an ending of the file's path that no other file of the run has."""
        usual = os.path.basename(file) if os.path.isabs(file) else file
        taken = {ending for other in self._files - {file} for ending in path_suffixes(other)}
        longer = [ending for ending in path_suffixes(file) - taken if len(ending) >= len(usual)]
        return min(longer, key=len) if usual in taken and longer else usual


def _prepare(path: Path) -> bytes:
    """Return the content of the file to update, which is created if need be."""
    if path.suffix == ".py":  # One that is empty, or has only comments, would pass for TOML.
        raise WriteError(path, "it is a Python file. Put a TOML file's name after --expectations.")
    with writing(path):
        if not path.exists():
            write_atomically(path, f"version = {VERSION}\n".encode())
    read_text(path)  # It explains why the file cannot be read.
    return path.read_bytes()


def _all_pass(uses: list[tuple[TestFinished, ExpectationUse]]) -> bool:
    return all(use.passed for _, use in uses)


def _remarks(table: ExpectationTable, entries: list[Expectation], what: str) -> Iterator[str]:
    for entry in entries[:_MOST_SHOWN]:
        subject = entry.fields.get("test") or entry.fields.get("op") or entry.reason
        yield f"{table.place_of(entry)}: the {entry.kind} for {subject!r} {what}."
    if len(entries) > _MOST_SHOWN:
        yield f"{table.path}: so do {len(entries) - _MOST_SHOWN} more entries."


def _without(entry: Expectation, names: set[str]) -> Fields | None:
    """Return the entry less the tests with these patterns, or None if that leaves it none."""
    tests = as_list(entry.fields.get("test"))
    others = [test for test in tests if test not in names]
    if tests and not others:
        return None
    unless = sorted({*as_list(entry.fields.get("unless")), *names.difference(tests)})
    return {
        **entry.fields,
        **({"test": others} if others != tests else {}),
        **({"unless": unless} if unless else {}),
    }


def _can_be_expected(result: TestFinished) -> bool:
    return bool(result.facets.device) and all(i.type != "UsageError" for i in result.incidents)


def _can_be_named(name: str) -> bool:
    """A pattern's surrounding space is ignored, and TOML cannot hold a lone surrogate."""
    return name == name.strip().encode(errors="replace").decode()


def _entry_for(result: TestFinished, file: str, usual_device: str) -> tuple[str, Fields]:
    red = [incident for incident in result.incidents if incident.outcome != "skipped"]
    is_fatal = any(i.type in _FATAL or i.device_fault for i in red)
    fields: Fields = {"file": pattern_for(file), "test": pattern_for(result.name)}
    if result.facets.device != usual_device:
        fields["device"] = result.facets.device
    if not is_fatal:
        types = sorted({incident.type for incident in red})
        fields["error"] = f"^{types[0]}:" if len(types) == 1 else f"^({'|'.join(types)}):"
    headline = next(iter(red[0].message.strip().splitlines()), "")
    fields["reason"] = f"{red[0].type}: {headline}".removesuffix(": ")[:_LONGEST_REASON]
    return SKIP if is_fatal else XFAIL, fields
