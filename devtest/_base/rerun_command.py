"""Building the command that runs a test again, quoted for the user's shell."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence

from devtest._base import settings
from devtest._base.settings import RunConfig

_PLAIN_WORD = r"(?a)-+[a-z]+|[\w./\\][\w./\\:-]*"
"""A word that neither cmd nor PowerShell needs to have quoted."""


def rerun(config: RunConfig, name: str, sample: int | None = None, device: str = "") -> str:
    """Return the command that reruns a test which devtest's own runner ran."""
    *words, prefix = config.command
    words.append(prefix + name)
    for flag, _, value in _options_to_repeat(config, sample, device):
        words += [flag, value]
    if config.runner != "auto":
        words += ["--runner", config.runner]
    if config.pytest_arguments:  # A project's own option may decide which tests there are.
        words += ["--", *config.pytest_arguments]
    return _shell_line({}, words)


def rerun_by(
    words: Sequence[str], config: RunConfig, sample: int | None = None, device: str = ""
) -> str:
    """Return a command of pytest or unittest, with devtest's options set as variables."""
    options = _options_to_repeat(config, sample, device)
    return _shell_line({variable: value for _, variable, value in options}, words)


def _options_to_repeat(
    config: RunConfig, sample: int | None, device: str
) -> Iterator[tuple[str, str, str]]:
    """Yield the flag, the variable and the value of each option that the test depends on."""
    config = config._replace(sample=sample)
    for option in settings.ENVIRONMENT_OPTIONS:
        if (value := getattr(config, option.field)) != option.default:
            yield option.flag, option.variable, str(value)
    only_for = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
    # A test without a device type may use sim as well.
    if settings.SIM in ([device] if device.isidentifier() else settings.names_in(only_for)):
        yield "--device", only_for, settings.SIM
    # torch's framework generates a plug-in's tests only on request.
    elif device in config.requested_devices and device not in ("cpu", "cuda"):
        yield "--device", only_for, device


def _shell_line(variables: dict[str, str], words: Sequence[str]) -> str:
    inherited = {
        key: "1" for key in (settings.SLOW_KEY, settings.LEAK_CHECK_KEY) if settings.env_flag(key)
    }
    if custom := settings.env_text(settings.CUSTOM_DEVICES_KEY):
        inherited[settings.CUSTOM_DEVICES_KEY] = custom
    all_variables = inherited | variables
    if sys.platform != "win32" or settings.env_text("MSYSTEM"):  # Git Bash sets it.
        return _posix_line(all_variables, words)
    # Windows shells keep a variable after the command, so it must be unset again.
    temporary = [key for key, value in variables.items() if settings.env_text(key) != value]
    # cmd sets PROMPT for the programs that it starts, and PowerShell does not.
    if settings.env_text("PSModulePath") and not settings.env_text("PROMPT"):
        return _powershell_line(all_variables, words, temporary)
    return _cmd_line(all_variables, words, temporary)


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
    """Quote for cmd, which interprets quotes and percent signs even inside quotes."""
    if '"' in text or "%" in text:
        return re.sub(r'[()%!^"<>&|]', r"^\g<0>", f'"{text}"')
    return f'"{text}"'
