"""The one command that runs a failed test again."""

import os.path
import shlex
import sys
import unittest

from devtest import settings
from devtest.devices.registry import environment_names_sim


def rerun_command(test: unittest.TestCase, sample: int | None, under_pytest: bool) -> str | None:
    """Return a shell command in the manner of the present run, or None if the test has no file.

    Only a run that ``run_tests`` drives is known to have a file that takes its flags.
    """
    cls, options = type(test), settings.run_options()
    module = sys.modules["__main__"] if options.takes_flags else sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None)
    bound_as = [key for key, value in getattr(module, "__dict__", {}).items() if value is cls]
    if file is None or not bound_as:
        return None
    variant = getattr(getattr(test, test._testMethodName), "variant", None)
    if not (variant and variant.operators):  # --sample would not select it.
        sample = None
    variables: dict[str, object] = {}
    for switch in (settings.SLOW_KEY, settings.LEAK_CHECK_KEY):
        if settings.flag(switch):
            variables[switch] = 1
    if environment_names_sim():  # Without this, its classes would not exist.
        for key in (settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY, settings.CUSTOM_DEVICES_KEY):
            if names := settings.split_names(settings.text(key)):
                variables[key] = ",".join(names)
    choices = [
        ("--sample", settings.SAMPLE_KEY, sample),
        ("--seed", settings.SEED_KEY, None if options.seed == settings.SEED else options.seed),
    ]
    name = f"{bound_as[0]}.{test._testMethodName}"
    if under_pytest:
        words = ["pytest", "::".join([_short(file), *name.split(".")])]
    elif cls.__module__ == "__main__" or options.takes_flags:
        words = ["python", *_main_script(), name]
    else:
        words = ["python", "-m", "unittest", f"{cls.__module__}.{name}"]
    for flag, variable, value in choices:
        if value is not None and options.takes_flags:
            words += [flag, str(value)]
        elif value is not None:
            variables[variable] = value
    return " ".join([*(f"{key}={value}" for key, value in variables.items()), shlex.join(words)])


def _main_script() -> list[str]:
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    return ["-m", spec.name] if spec else [_short(getattr(main, "__file__", sys.argv[0]))]


def _short(file: str) -> str:
    here = os.path.join(os.getcwd(), "")
    return os.path.abspath(file).removeprefix(here)
