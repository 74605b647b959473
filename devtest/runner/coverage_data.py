"""Measuring workers with coverage.py, when it measures the process that they work for.

That is the supervisor under ``coverage run``, and the process that collected the tests under
pytest-cov. Each worker writes a data file of its own, which that process combines at the end.
"""

import copy
import glob
import os.path
import sys
from pathlib import Path
from typing import Any

CoverageSettings = Any
"""A ``CoverageConfig``. coverage.py is imported only in a run that uses it."""


def _current() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if hasattr(coverage, "Coverage") else None  # type: ignore[union-attr]


def settings_for_workers(folder: Path | None = None) -> CoverageSettings:
    """Return how this process is measured, or None. The data goes to ``folder``, if it is given."""
    if (current := _current()) is None:
        return None
    config = copy.deepcopy(current.config)
    name = os.path.basename(config.data_file)
    config.data_file = os.path.join(folder, name) if folder else os.path.abspath(config.data_file)
    _allow_no_data(config)
    return config


def start(config: CoverageSettings) -> None:
    """Measure this process, unless it is a fork of one that was being measured."""
    if config is not None and _current() is None:
        import coverage

        measurement = coverage.Coverage(data_suffix=True, config_file=False)
        measurement.config = config
        measurement.start()


def flush() -> None:
    """Write what has been measured so far, if anything is."""
    if current := _current():
        current.get_data()


def combine(folder: Path) -> None:
    """Add the workers' data files in ``folder`` to this process's own data."""
    if (current := _current()) is None:
        return
    _allow_no_data(current.config)
    own = current.get_data()
    for path in folder.glob(f"{glob.escape(os.path.basename(current.config.data_file))}.*"):
        (data := type(own)(str(path))).read()
        own.update(data)
        data.erase()


def _allow_no_data(config: CoverageSettings) -> None:
    """One process may run none of the measured code."""
    config.disable_warnings = [*config.disable_warnings, "no-data-collected", "module-not-imported"]
