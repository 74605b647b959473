"""The directives that make the two reference pages from the package itself."""

import ast
import inspect
from collections import defaultdict
from pathlib import Path

from sphinx.util.docutils import SphinxDirective

import devtest
from devtest import cli

TITLES = {
    "core": "Test cases",
    "compare": "Comparison",
    "runner": "Running",
    "numerics": "Accuracy and gradients",
    "tensors": "Tensors and dtypes",
    "opcheck": "Checking operators",
    "opinfo": "Describing operators",
    "opdb": "The operator database",
    "declarative": "Declarative tests",
    "modeldiff": "Tensor dumps",
    "distributed": "Multi-process tests",
    "devices": "Devices",
    "sim": "The simulated device",
    "torch_names": "Flags, skips and scoped settings",
    "errors": "Errors",
    "_base": "Settings",
}


class Api(SphinxDirective):
    def run(self):
        parts = defaultdict(list)
        for node in ast.parse(Path(devtest.__file__).with_suffix(".pyi").read_text()).body:
            parts[node.module.partition(".")[0]] += [alias.asname for alias in node.names]
        lines = []
        for part in sorted(parts, key=list(TITLES).index):
            lines += [TITLES[part], "-" * len(TITLES[part]), ""]
            others = []
            for name in parts[part]:
                value = getattr(devtest, name)
                if inspect.isclass(value):
                    lines += [f".. autoclass:: devtest.{name}", "   :members:"]
                    lines += [""]
                    if name == "TestCase":
                        lines += inherited_methods(value)
                elif inspect.isfunction(value) and value.__doc__:
                    lines += [f".. autofunction:: devtest.{name}", ""]
                else:
                    others.append(f"``{name}``")
            lines += [f"Also: {', '.join(others)}.", ""] * bool(others)
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


def inherited_methods(cls):
    """List the methods that come from devtest's own bases, and none of unittest's."""
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("devtest.")]
    names = [n for base in bases for n, v in vars(base).items() if callable(v) and n[0] != "_"]
    return [f"   .. automethod:: {name}\n" for name in names]


class Commands(SphinxDirective):
    def run(self):
        lines = []
        for name in cli.COMMANDS:
            text = cli.parser_of(name).format_help()
            lines += [f"devtest {name}", "-" * (len(name) + 8), "", ".. code-block:: text", ""]
            lines += [*(f"   {line}" for line in text.splitlines()), ""]
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


def setup(app):
    app.add_directive("devtest-api", Api)
    app.add_directive("devtest-commands", Commands)
