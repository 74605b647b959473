"""The one command that runs a failed test again."""

import os.path
import sys
import unittest

from devtest._base import rerun_command as rerun, settings


def rerun_command(test: unittest.TestCase, sample: int | None, under_pytest: bool) -> str | None:
    """Return a shell command in the manner of the present run, or None if the test has no file."""
    cls, options = type(test), settings.run_options()
    module = sys.modules.get(options.module if options.command else cls.__module__)
    file = getattr(module, "__file__", None)
    bound_as = [key for key, value in getattr(module, "__dict__", {}).items() if value is cls]
    if not (bound_as and (file or options.module != "__main__")):
        return None
    variant = getattr(getattr(test, test._testMethodName), "variant", None)
    if not (variant and variant.operators):  # --sample would not select it.
        sample = None
    name = f"{bound_as[0]}.{test._testMethodName}"
    device = (variant and variant.site.device_type) or getattr(cls, "device_type", "")
    if options.command:
        return rerun.rerun(options, name, sample, device)
    if under_pytest:
        words = ["pytest", "::".join([_short(str(file)), *name.split(".")])]
    elif cls.__module__ == "__main__":
        spec = getattr(module, "__spec__", None)
        words = ["python", *(["-m", spec.name] if spec else [_short(str(file))]), name]
    else:
        words = ["python", "-m", "unittest", f"{cls.__module__}.{name}"]
    return rerun.rerun_by(words, options, sample, device)


def _short(file: str) -> str:
    try:
        return os.path.abspath(file).removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # The test has deleted the working directory.
        return file
