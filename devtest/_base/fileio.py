"""Working with a project's files: finding and importing source files, and writing files safely."""

import contextlib
import errno
import glob
import importlib.util
import os
import re
import shutil
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from devtest.errors import UsageError

TEST_FILE = re.compile(r"(test.*|[^.].*_test)\.py")
"""The names of the files that are searched for tests."""

_NOT_SEARCHED = frozenset({"__pycache__", "node_modules", "site-packages"})
_PROJECT_FILES = frozenset({"pyproject.toml", "setup.py"})
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def display_path(path: str, folder: str = "") -> str:
    """Return a path as reports show it: relative if it is below ``folder``, or the current one."""
    below = os.path.abspath(path).removeprefix(os.path.join(folder or os.getcwd(), ""))
    return below.replace(os.sep, "/")


def module_name_of(path: Path) -> tuple[Path, list[str]]:
    """Return the folder above the file's packages, and the parts of its module's name."""
    root, parts = path.absolute().parent, [path.stem.replace(".", "_")]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    return root, parts


def import_folders(file: Path) -> list[str]:
    """Return what a test file finds at the front of ``sys.path``."""
    return [str(module_name_of(file)[0]), os.getcwd()]


def import_from_path(
    name: str, path: str | os.PathLike[str], code: types.CodeType | None = None
) -> types.ModuleType:
    """Import a file as the module ``name``. Pass its ``code`` if that is already compiled."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if code is None:
        spec.loader.exec_module(module)
    else:
        exec(code, vars(module))
    return module


def find_files(root: str, pattern: re.Pattern[str]) -> Iterator[str]:
    """Yield the files below ``root`` whose names match ``pattern``, in sorted order.

    Hidden folders, virtual environments and build output are not searched.
    """

    def raise_error(error: OSError) -> None:
        raise UsageError(f"Cannot search {error.filename}: {error.strerror}.")

    visited = set()
    for folder, folders, files in os.walk(root, onerror=raise_error, followlinks=True):
        is_environment = any(name in files or name in folders for name in _ENVIRONMENT_MARKERS)
        if os.path.realpath(folder) in visited or (is_environment and folder != root):
            folders.clear()
            continue
        visited.add(os.path.realpath(folder))
        searched = (name for name in folders if name not in _NOT_SEARCHED and name[0] != ".")
        folders[:] = sorted(name for name in searched if not is_build_output(folder, name, files))
        for file in sorted(files):
            if pattern.fullmatch(file):
                yield os.path.join(folder, file)


def is_build_output(parent: str, name: str, siblings: list[str]) -> bool:
    """Return whether a build made this folder. One named ``dist`` may hold distributed tests."""
    if name not in ("build", "dist"):
        return False
    with contextlib.suppress(OSError):
        contents = os.listdir(os.path.join(parent, name))
        if "CMakeCache.txt" in contents:
            return True
        # A build puts its copies in subfolders, such as build/lib.
        if "__init__.py" in contents or any(map(TEST_FILE.fullmatch, contents)):
            return False
    is_in_tests = os.path.basename(os.path.abspath(parent)) in ("test", "tests")
    is_cmake_project = name == "build" and "CMakeLists.txt" in siblings
    return not is_in_tests and (is_cmake_project or not _PROJECT_FILES.isdisjoint(siblings))


def remove_bytecode(source: Path) -> None:
    """Delete the ``.pyc`` files of a source file that has just been changed.

    Python and pytest would keep using them if the source has the same size as before, and was
    modified within the same second.
    """
    folder = Path(importlib.util.cache_from_source(str(source))).parent
    with contextlib.suppress(OSError):
        for compiled in folder.glob(f"{glob.escape(source.stem)}.*.pyc"):
            compiled.unlink()


# Writing files

_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


class WriteError(UsageError):
    """A file could not be written, or devtest refuses to overwrite it."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    @classmethod
    def from_os_error(cls, error: OSError, path: Path) -> "WriteError":
        return cls(path, f"{error.strerror or error}.")

    def __str__(self) -> str:
        return f"Cannot write {self.path}: {self.reason}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an ``OSError`` in the block into a ``WriteError`` that names ``path``."""
    try:
        yield
    except OSError as error:
        raise WriteError.from_os_error(error, path) from error


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file's content, and keep its owner, mode, attributes and links.

    The data goes to a temporary file, which is then renamed. Where a rename would change more than
    the content, as for a hard link, the file is overwritten in place and restored if that fails.

    Raises:
        WriteError: If the file cannot be written. It keeps its old content.
    """
    with writing(path):
        if is_stream(path):
            with open_for_writing(path) as stream:
                stream.write(data)
            return
        target = Path(os.path.realpath(path))
        try:
            old = target.stat()
        except FileNotFoundError:
            _replace_by_rename(target, data, None)
            return
        if not os.access(target, os.W_OK):
            raise WriteError(path, "the file is read-only. Make it writable.")
        if old.st_nlink > 1:
            _overwrite_in_place(target, data)
            return
        try:
            _replace_by_rename(target, data, old)
        except OSError as error:
            # The file is another user's, its folder is read-only, or it is a mount point.
            if error.errno not in (errno.EPERM, errno.EACCES, errno.EROFS, errno.EBUSY):
                raise
            _overwrite_in_place(target, data)


def is_stream(path: Path) -> bool:
    """Return whether ``path`` is a device, a pipe or a descriptor, which cannot be replaced."""
    return _descriptor(path) is not None or path.is_char_device() or path.is_fifo()


def open_for_writing(path: Path) -> BinaryIO:
    """Open and empty a file. A descriptor such as ``/dev/stdout`` keeps what it already has."""
    descriptor = _descriptor(path)
    return open(path if descriptor is None else os.dup(descriptor), "wb")


def _descriptor(path: Path) -> int | None:
    if found := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d{1,9})", str(path)):
        return int(found[1])
    return _STANDARD_STREAMS.get(str(path))


def _replace_by_rename(path: Path, data: bytes, old: os.stat_result | None) -> None:
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    file = temporary.open("xb")
    try:
        with file:
            if old:
                new = temporary.stat()
                if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                    os.chown(temporary, old.st_uid, old.st_gid)
                # Before the data, so that a private file's content is never readable by others.
                shutil.copystat(path, temporary)
                os.utime(temporary)
            file.write(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _overwrite_in_place(path: Path, data: bytes) -> None:
    def write(content: bytes) -> None:
        # Truncating last keeps the old content's blocks, so a full disk has room to restore it.
        with path.open("r+b") as file:
            file.write(content)
            file.truncate()

    before = path.read_bytes()
    try:
        write(data)
    except BaseException:
        write(before)
        raise
