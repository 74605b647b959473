"""Starting the new interpreters that workers and ranks come from: fork servers, or spawned ones."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder

from devtest._base import PACKAGE_FOLDER, settings
from devtest.errors import UsageError

# A socket's path has at most 103 bytes on macOS, and multiprocessing's file name takes 18.
_LONGEST_SOCKET_FOLDER = 103 - 18
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def import_path(*, skip: int = 0) -> list[str]:
    """Return a path on which a new interpreter finds the same modules that this one has loaded.

    It is ``sys.path`` without its first ``skip`` entries. A folder that was put in front later,
    and whose ``torch.py`` or ``random.py`` would now hide a loaded module, goes to the end.
    """
    path = [os.path.abspath(entry) for entry in sys.path[skip:] if isinstance(entry, str)]
    library = os.path.dirname(os.__file__)
    in_front = path[: path.index(library)] if library in path else []
    home = os.path.dirname(PACKAGE_FOLDER)
    return sorted([*path, home], key=lambda entry: entry in in_front and _hides_a_module(entry))


def _hides_a_module(folder: str) -> bool:
    try:
        names = {name.partition(".")[0] for name in os.listdir(folder)}
    except OSError:
        return False
    for name in (names - {"__main__"}) & sys.modules.keys():
        loaded = getattr(sys.modules[name], "__file__", None)
        found = getattr(PathFinder.find_spec(name, [folder]), "origin", None)
        if loaded and found and os.path.realpath(loaded) != os.path.realpath(found):
            return True
    return False


@contextlib.contextmanager
def importing_from(path: Sequence[str]) -> Iterator[None]:
    """Give an interpreter that multiprocessing starts in the block ``path``, and no other.

    It imports from the variable and the current folder at first, and then from ``sys.path``.
    A process that is started in the block must restore its environment and ``sys.path`` itself.
    """
    previous, sys.path = sys.path, list(path)
    try:
        with settings.exported({"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(path)}):
            yield
    finally:
        sys.path = previous


def socket_folder() -> str:
    """Return multiprocessing's temporary folder, after moving it if a socket cannot be made there.

    Call it before starting a fork server. The folder is removed when this process exits.
    """
    folder = multiprocessing.util.get_temp_dir()
    if sys.platform == "win32" or len(os.fsencode(folder)) <= _LONGEST_SOCKET_FOLDER:
        return folder
    for parent in _SHORT_FOLDERS:
        with contextlib.suppress(OSError):
            folder = tempfile.mkdtemp(prefix="pymp-", dir=parent)
            multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=-100)
            multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]
            return folder
    raise UsageError(
        f"The path of {tempfile.gettempdir()} is too long for a socket, and none of "
        f"{', '.join(_SHORT_FOLDERS)} is writable. Set TMPDIR to a shorter path."
    )
