"""The directives that make the two reference pages from the package itself."""

import ast
import inspect
from pathlib import Path

from sphinx.util.docutils import SphinxDirective

import devtest
from devtest import cli


class Api(SphinxDirective):
    def run(self):
        stub = Path(devtest.__file__).with_suffix(".pyi").read_text(encoding="utf-8")
        lines = []
        for section in stub.split("\n## ")[1:]:
            title, _, imports = section.partition("\n")
            names = [alias.asname for node in ast.parse(imports).body for alias in node.names]
            lines += [title, "-" * len(title), "", *entries(names)]
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


def entries(names):
    """Document the classes and functions, and list the other names after them."""
    lines, others = [], []
    for name in names:
        value = getattr(devtest, name)
        if inspect.isclass(value):
            lines += [f".. autoclass:: devtest.{name}", "   :members:", ""]
            if name == "TestCase":
                lines += inherited_methods(value)
        elif inspect.isfunction(value) and value.__doc__:
            lines += [f".. autofunction:: devtest.{name}", ""]
        else:
            others.append(f"``{name}``")
    if others:
        lines += [f"Also: {', '.join(others)}.", ""]
    return lines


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
