"""The command ``devtest simulate``."""

import argparse
import os
import shutil
import sys
from typing import NoReturn

from devtest._base import settings, simulation_state
from devtest._base.simulation import Simulation
from devtest.cli import options
from devtest.errors import UsageError
from devtest.runner import startup

_IGNORE_PYTHONPATH = ("-E", "-I", "-S")


def add_simulate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--simulate cuda[:SETTINGS]] (SCRIPT | -m MODULE) [ARG ...]"
    text = "what would follow `python`: a script or -m MODULE, and its arguments"
    parser.add_argument("program", nargs="*", metavar="SCRIPT", help=text)
    options.add_group(parser, "simulation", [settings.SIMULATE_OPTION])
    parser.set_defaults(runs_program=True)


def simulate_command(arguments: argparse.Namespace) -> NoReturn:
    """Run a Python program, and the Python processes that it starts, on simulated CUDA.

    The exit status is the program's own, or 2 if the simulator cannot start.
    """
    simulation = options.make_config(arguments).simulate or Simulation()
    python_options, program = startup.split_command_line(arguments.program)
    if not program:
        raise UsageError("Name a program, as in `devtest simulate train.py` or `-m MODULE`.")
    if ignoring := [option for option in python_options if option in _IGNORE_PYTHONPATH]:
        raise UsageError(f"Python's option {ignoring[0]} would turn the simulation off. Remove it.")
    if not (program[0].startswith("-") or os.path.exists(program[0])):
        hint = " For an installed command, write -m MODULE." if shutil.which(program[0]) else ""
        raise UsageError(f"There is no file {program[0]!r}.{hint}")
    simulation_state.export(simulation, announce=True)
    startup.replace_process([sys.executable, *arguments.program], settings.child_environment())
