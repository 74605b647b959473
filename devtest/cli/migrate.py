"""The command ``devtest migrate``."""

import argparse
import difflib
import io
import os
import sys
from collections.abc import Iterator

from devtest._base.events import EXIT_FAILED
from devtest._base.fileio import WriteError, display_path, write_atomically
from devtest.migrate.rewrite import FileChange, plan_migration


def add_migrate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, or folders to search")
    parser.add_argument("--diff", action="store_true", help="print a patch, and change no file")


def migrate_command(arguments: argparse.Namespace) -> int:
    """Rewrite imports of torch.testing._internal to devtest, and list the names that must stay."""
    planned = plan_migration(arguments.paths)
    errors = dict(planned.errors)
    for change in planned.changes:
        if arguments.diff:
            sys.stdout.buffer.writelines(_patch(change))
        elif change.after != change.before:
            try:
                write_atomically(change.path, change.after)
            except WriteError as error:
                errors[change.path] = f"it cannot be written: {error.reason}"
    done = [change for change in planned.changes if change.path not in errors]
    lines = [f"{change.name}:{line}: {text}" for change in done for line, text in change.notes]
    rewritten = sum(change.after != change.before for change in done)
    lines.append(
        f"{'Would rewrite' if arguments.diff else 'Rewrote'} {rewritten} of {planned.searched} "
        f"files. Files still on torch's framework: {sum(each.needs_framework for each in done)}."
    )
    sys.stdout.buffer.writelines(os.fsencode(f"{line}\n") for line in lines)
    sys.stdout.flush()
    for path, reason in errors.items():
        print(f"{display_path(str(path))}: not migrated: {reason}", file=sys.stderr)
    return EXIT_FAILED if errors else 0


def _patch(change: FileChange) -> Iterator[bytes]:
    """Yield a byte-exact diff, for ``git apply`` or ``patch -p1``."""
    before, after = (io.BytesIO(data).readlines() for data in (change.before, change.after))
    name = os.fsencode(change.name.lstrip("/")) + (b"\t" if " " in change.name else b"")
    for line in difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
