"""Wording the shell command that runs a test again."""

import re
import shlex
import sys
from collections.abc import Sequence

from devtest._base import settings
from devtest._base.settings import RunConfig

_PLAIN_WORD = r"(?a)-+[a-z]+|[\w./\\][\w./\\:-]*"
"""Neither shell of Windows changes such a word."""


def rerun(options: RunConfig, name: str, sample: int | None = None, device: str = "") -> str:
    """Return the command for a test of a run that devtest drives."""
    *words, prefix = options.command
    words.append(prefix + name)
    for flag, _, value in _choices(options, sample, device):
        words += [flag, value]
    return _line({}, words)


def rerun_by(
    words: Sequence[str], options: RunConfig, sample: int | None = None, device: str = ""
) -> str:
    """Return the command of another runner, which needs the options as variables."""
    return _line({key: value for _, key, value in _choices(options, sample, device)}, words)


def _choices(options: RunConfig, sample: int | None, device: str) -> list[tuple[str, str, str]]:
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
    everything = inherited | variables
    if sys.platform != "win32" or settings.text("MSYSTEM"):  # Git Bash sets it.
        return _posix_line(everything, words)
    # A variable outlasts the command in these shells, and would narrow every later run.
    temporary = [key for key, value in variables.items() if settings.text(key) != value]
    # cmd sets PROMPT for the programs that it starts, and PowerShell does not.
    if settings.text("PSModulePath") and not settings.text("PROMPT"):
        return _powershell_line(everything, words, temporary)
    return _cmd_line(everything, words, temporary)


def _posix_line(variables: dict[str, str], words: Sequence[str]) -> str:
    assignments = (f"{key}={shlex.quote(value)}" for key, value in variables.items())
    return " ".join([*assignments, shlex.join(words)])


def _powershell_line(variables: dict[str, str], words: Sequence[str], temporary: list[str]) -> str:
    def quoted(text: str) -> str:
        # PowerShell takes typographic single quotes for plain ones.
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"

    assignments = (f"$env:{key}={quoted(value)}" for key, value in variables.items())
    command = " ".join(word if re.fullmatch(_PLAIN_WORD, word) else quoted(word) for word in words)
    return "; ".join([*assignments, command, *(f"$env:{key}=$null" for key in temporary)])


def _cmd_line(variables: dict[str, str], words: Sequence[str], temporary: list[str]) -> str:
    assignments = (f"set {_cmd_quoted(f'{key}={value}')}" for key, value in variables.items())
    command = " ".join(_cmd_argument(word) for word in words)
    return " & ".join([*assignments, command, *(f'set "{key}="' for key in temporary)])


def _cmd_argument(word: str) -> str:
    if re.fullmatch(_PLAIN_WORD, word):
        return word
    # The program splits its own command line, by the rules of the C runtime.
    return _cmd_quoted(re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', r"\""))


def _cmd_quoted(text: str) -> str:
    """Inside quotes, cmd still acts on quotes and percent signs. Carets hide those from it."""
    if '"' in text or "%" in text:
        return re.sub(r'[()%!^"<>&|]', r"^\g<0>", f'"{text}"')
    return f'"{text}"'
