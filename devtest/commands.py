"""Wording the shell command that runs a test again."""

import shlex
from collections.abc import Sequence

from devtest import settings
from devtest.settings import RunOptions


def rerun(options: RunOptions, name: str, sample: int | None = None, device: str = "") -> str:
    """Return the command for a test of a run that devtest drives."""
    *words, prefix = options.command
    words.append(prefix + name)
    for flag, _, value in _choices(options, sample, device):
        words += [flag, value]
    return _line({}, words)


def rerun_by(
    words: Sequence[str], options: RunOptions, sample: int | None = None, device: str = ""
) -> str:
    """Return the command of another runner, which needs the options as variables."""
    return _line({key: value for _, key, value in _choices(options, sample, device)}, words)


def _choices(options: RunOptions, sample: int | None, device: str) -> list[tuple[str, str, str]]:
    """Return the flag, the variable and the value of each option that the test depends on."""
    only_for = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
    # A test without a device type may use sim as well.
    devices = [device] if device else settings.split_names(settings.text(only_for).casefold())
    choices = [
        ("--sample", settings.SAMPLE_KEY, sample),
        ("--seed", settings.SEED_KEY, None if options.seed == settings.SEED else options.seed),
        ("--expectations", settings.EXPECTATIONS_KEY, options.expectations),
        ("--device", only_for, settings.SIM if settings.SIM in devices else None),
    ]
    return [(flag, key, str(value)) for flag, key, value in choices if value is not None]


def _line(variables: dict[str, str], words: Sequence[str]) -> str:
    inherited = {
        key: "1" for key in (settings.SLOW_KEY, settings.LEAK_CHECK_KEY) if settings.flag(key)
    }
    if custom := settings.text(settings.CUSTOM_DEVICES_KEY):
        inherited[settings.CUSTOM_DEVICES_KEY] = custom
    assignments = (f"{key}={shlex.quote(value)}" for key, value in (inherited | variables).items())
    return " ".join([*assignments, shlex.join(words)])
