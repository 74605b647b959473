"""What ``migrate --check`` runs in each fork: listing one file's tests, on either framework."""

import contextlib
import importlib.util
import io
import linecache
import multiprocessing
import os
import sys
import traceback
import unittest
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from devtest._base.fileio import module_name_of
from devtest._base.introspection import SourceFile
from devtest.core import accounting
from devtest.migrate.inventory import CollectionRequest, Inventory
from devtest.migrate.skip_probe import state_of
from devtest.runner.worker.collection import TestFilter, TestItem, collect
from devtest.runner.worker.executor import is_skip
from devtest.runner.worker.loading import import_path
from devtest.runner.worker.main_block import replacing_run_tests, run_main_block


def main(request: CollectionRequest, pipe: Connection) -> None:
    prepare_process(request.path)
    _substitute_sources(request.sources)
    try:
        if needs_pytest(request):
            from devtest.migrate.pytest_collector import collect_with_pytest

            inventory = collect_with_pytest(request.path)
        else:
            items = load_tests(request.path)
            inventory = Inventory({item.name: state_of(item) for item in items})
    except BaseException as error:
        if is_skip(error):
            inventory = Inventory({}, skip=str(error) or "no reason is given")
        else:
            inventory = Inventory({}, traceback.format_exception_only(error)[-1].splitlines()[0])
    pipe.send(inventory)


def prepare_process(path: Path) -> None:
    """Silence this process, and give it the state of one that was started for a file."""
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = [str(path)]


def needs_pytest(request: CollectionRequest) -> bool:
    """Return whether the project is one for pytest, or the file may have pytest's marks."""
    has_marks = SourceFile(str(request.path)).uses_name("pytest")
    return request.uses_pytest or (has_marks and importlib.util.find_spec("pytest") is not None)


def load_tests(path: Path) -> list[TestItem]:
    """Import a file, and return the unittest tests that running it as a script would find."""
    source, items = SourceFile(str(path)), []

    def gather() -> None:
        module = sys.modules[".".join(module_name_of(path)[1])]
        if source.uses_name("devtest"):  # Only devtest reports a test that no runner would find.
            accounting.account_for(module, source, runner="unittest")
        items.extend(collect(module, (), TestFilter()).selected)

    def gather_and_stop(*args: object, **kwargs: object) -> NoReturn:
        gather()
        raise _RunnerCalled

    # The file may start its tests without checking that it is the main module.
    with (
        contextlib.suppress(_RunnerCalled),
        replacing_run_tests(gather_and_stop),
        mock.patch.object(unittest.TestProgram, "__init__", gather_and_stop),
    ):
        run_main_block(import_path(str(path), source), source, gather)
    return items


class _RunnerCalled(BaseException):
    """Raised to leave a file at the call that would have run its tests."""


def _substitute_sources(sources: Mapping[Path, bytes]) -> None:
    """Have imports, and whatever reads the source of imported code, see ``sources``."""

    def substituting(original: Callable[..., Any], convert: Callable[[bytes, str], object]) -> Any:
        def substitute(subject: Any, *args: Any, **kwargs: Any) -> Any:
            name = str(getattr(subject, "path", subject))
            data = sources.get(Path(os.path.realpath(name)))
            return original(subject, *args, **kwargs) if data is None else convert(data, name)

        return substitute

    readers: list[tuple[object, str, Callable[[bytes, str], object]]] = [
        (SourceFileLoader, "get_code", _compile),
        (Path, "read_bytes", lambda data, name: data),
        (linecache, "updatecache", _source_lines),
    ]
    for owner, attribute, convert in readers:
        setattr(owner, attribute, substituting(getattr(owner, attribute), convert))


def _compile(data: bytes, name: str) -> object:
    return compile(data, name, "exec", dont_inherit=True)


def _source_lines(data: bytes, name: str) -> list[str]:
    return io.StringIO(importlib.util.decode_source(data)).readlines()
