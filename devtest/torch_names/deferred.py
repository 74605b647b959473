"""A flag or a number that is worked out when it is first used."""

import functools
import operator
from collections.abc import Callable
from typing import Any


def _on_value(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: operation(self.value, *others)


class Deferred:
    """Stands for ``compute()`` in conditions, comparisons, ``&``, ``|`` and text.

    Where a real ``bool`` is required, as by torch's functions, write ``bool(flag)``.
    """

    def __init__(self, compute: Callable[[], object]) -> None:
        self._compute = compute

    @functools.cached_property
    def value(self) -> object:
        found = self._compute()
        return found.value if isinstance(found, Deferred) else found

    __bool__ = _on_value(bool)
    __index__ = _on_value(int)
    __hash__ = _on_value(hash)
    __repr__ = _on_value(repr)
    __format__ = _on_value(format)
    __eq__ = _on_value(operator.eq)
    __lt__ = _on_value(operator.lt)
    __le__ = _on_value(operator.le)
    __gt__ = _on_value(operator.gt)
    __ge__ = _on_value(operator.ge)
    __and__ = __rand__ = _on_value(operator.and_)
    __or__ = __ror__ = _on_value(operator.or_)
    __floordiv__ = _on_value(operator.floordiv)
