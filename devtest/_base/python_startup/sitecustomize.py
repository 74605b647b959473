"""Makes a new Python process import devtest right after torch, which enables simulated CUDA.

Any interpreter may inherit ``PYTHONPATH``, so this file uses no recent syntax, and leaves a Python
without devtest alone. It removes its folder from ``sys.path``, and runs the ``sitecustomize`` that
it has hidden, if there is one.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 11)


def _import_devtest(torch: object) -> None:
    import importlib.util

    if "devtest" not in sys.modules and importlib.util.find_spec("devtest"):
        importlib.import_module("devtest")


def _install_hook() -> None:
    from importlib.machinery import SourceFileLoader

    path = os.path.join(os.path.dirname(_FOLDER), "import_hooks.py")
    hooks = type(sys)("devtest_import_hooks")
    SourceFileLoader(hooks.__name__, path).exec_module(hooks)
    hooks.after_import("torch", _import_devtest)


def _run_hidden_sitecustomize() -> None:
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    if sys.version_info >= _OLDEST_PYTHON:
        _install_hook()
    _run_hidden_sitecustomize()
