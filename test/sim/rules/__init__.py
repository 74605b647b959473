"""CUDA's rules, as small programs that the simulator and a real GPU must both agree with.

A rule is a wrong program, its corrected twin, and its source: a public bug report, as project and
number, or a place in the source or documentation of torch or CUDA. A right program has no twin; it
is there because a checker could easily mistake it for a wrong one.

A program that takes ``device`` and ``gpu`` gets a device type and its module, such as ``"cuda"``
and ``torch.cuda``, and also runs on ``sim``. A program without parameters is for CUDA alone.

Three comments mark the lines of a wrong program:

``# fault``
    The program must stop at this line.
``# earlier access``
    The other half of a race. The message must name both this line and the faulty one.
``# reported here``
    The error is deferred to this line, so the message must name the faulty one.
"""

import dataclasses
import importlib
import inspect
from collections.abc import Callable

TOPICS = ("streams", "transfers", "allocator", "graphs", "waits", "operators", "devices")


@dataclasses.dataclass
class Rule:
    """One row of the table.

    Attributes:
        source: Where the rule comes from.
        right: The program that must run. It asserts its own result.
        wrong: The program that must stop, if there is one.
        message: A regular expression for the error, written as ``Type: text``.
        deterministic: Whether a real GPU stops the wrong program every time.
        gpus: How many devices the programs need.
    """

    source: str
    right: Callable | None = None
    wrong: Callable | None = None
    message: str = ""
    deterministic: bool = True
    gpus: int = 1

    def corrected(self, program):
        """Add the twin of the wrong program."""
        self.right = program

    @property
    def cuda_only(self):
        return not inspect.signature(self.right).parameters

    def marked_line(self, comment):
        """Return the number of the wrong program's line that ends in this comment, or None."""
        lines, start = inspect.getsourcelines(self.wrong)
        marked = (n for n, line in enumerate(lines, start) if line.endswith(f"# {comment}\n"))
        return next(marked, None)


def error(source, message, *, gpus=1):
    """Declare a wrong program that a real GPU always stops."""
    return lambda program: Rule(source, wrong=program, message=message, gpus=gpus)


def hazard(source, message="(?i)race", *, gpus=1):
    """Declare a wrong program whose outcome on a real GPU depends on timing or on the allocator."""
    return lambda program: Rule(
        source, wrong=program, message=message, deterministic=False, gpus=gpus
    )


def right(source, *, gpus=1):
    """Declare a program that must run without a false alarm."""
    return lambda program: Rule(source, right=program, gpus=gpus)


def load_rules():
    """Return every rule by its name, which is ``topic.function``."""
    return {
        f"{topic}.{name}": rule
        for topic in TOPICS
        for name, rule in vars(importlib.import_module(f"{__name__}.{topic}")).items()
        if isinstance(rule, Rule)
    }
