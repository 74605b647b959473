"""Reading a callable's signature in the same way on every version of Python."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Return ``inspect.signature(function)`` without evaluating the annotations.

    Since Python 3.14, an annotation may use a name that is imported only for type checkers.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.STRING
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)
