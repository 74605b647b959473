"""The module that a worker of ``devtest check`` runs: one ``OpSuite`` over the operators named."""

import importlib
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from devtest._base import settings
from devtest.core.instantiate import instantiate_device_type_tests
from devtest.errors import BadOption, suggestion
from devtest.opcheck.suite import OpSuite
from devtest.runner.worker.desk import Desk
from devtest.runner.worker.loading import import_path


def load_suite(desk: Desk) -> None:
    module = sys.modules["operators"] = types.ModuleType("operators")
    module.__file__ = desk.file
    members = {"op_list": _operators(desk.file), "__module__": module.__name__}
    if not settings.flag(settings.SLOW_KEY):  # It would be one skip for each operator.
        members["test_inductor"] = None
    suite = type("TestOps", (OpSuite,), members)
    instantiate_device_type_tests(suite, vars(module), allow_mps=True, allow_xpu=True)
    desk.serve(module)


def _operators(target: str) -> Any:
    place, _, name = target.rpartition(":")
    sys.path.insert(0, os.getcwd())
    try:
        module = import_path(place) if os.path.isfile(place) else importlib.import_module(place)
    except (ModuleNotFoundError, ValueError) as error:
        if place and not place.startswith(getattr(error, "name", None) or "?"):
            raise  # The module is there, and failed on an import of its own.
        raise BadOption(
            f"There is no module or file {place!r}. Write the likes of my_ops:OPS."
        ) from None
    if not hasattr(module, name):
        raise BadOption(f"{place} has no {name!r}.{suggestion(name, dir(module))}")
    found = getattr(module, name)
    operators = list(found) if isinstance(found, Iterable) else [found]
    if not (operators and all(hasattr(op, "supported_dtypes") for op in operators)):
        raise BadOption(f"{target} must be an OpInfo, or a list of at least one.")
    return operators
