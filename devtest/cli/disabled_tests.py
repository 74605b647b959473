"""The command ``devtest import``."""

import argparse
import functools
from pathlib import Path

from devtest._base import settings
from devtest.expectations import disabled_tests


def add_import_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="JSON", help="such as .pytorch-disabled-tests.json")
    text = "the file to create, or to add to"
    add("--expectations", dest="target", type=Path, required=True, metavar="FILE", help=text)
    add_list = functools.partial(
        add, action="extend", type=settings.split_names, default=[], metavar="NAMES"
    )
    text = f"those in effect, of {', '.join(disabled_tests.PLATFORMS)} (default: this machine's)"
    add_list("--platform", help=text)
    add_list("--except-platform", help="leave out the tests that list one of these")
    add("--replace", action="store_true", help="first remove every skip that has `disabled`")


def import_command(arguments: argparse.Namespace) -> int:
    """Add a skip to an expectations file for each test in PyTorch's disabled-tests JSON."""
    tests = disabled_tests.read_disabled_tests(arguments.source)
    named = arguments.platform or disabled_tests.current_platforms()
    platforms = disabled_tests.parse_platforms(named)
    skips = disabled_tests.SkipList(tests, platforms, arguments.except_platform)
    changes = disabled_tests.add_skips(arguments.target, skips.tests, replaces=arguments.replace)
    print(*changes, f"Platforms: {', '.join(sorted(platforms))}.", *skips.notes(), sep="\n")
    return 0
