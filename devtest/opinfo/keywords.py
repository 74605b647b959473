"""The keywords that an ``OpInfo`` takes besides its fields, and the error for any other."""

import dataclasses
import functools
from typing import Any, TypeVar

from devtest.devices.registry import canonical_name
from devtest.errors import UsageError, suggestion
from devtest.opinfo.declaration import DTYPES_IF, Declaration

T = TypeVar("T", bound=type[Declaration])

OLDER_NAMES = {
    "handles_complex_extremals": "handles_complex_extremal_values",
    "promotes_integers_to_float": "promotes_int_to_float",
    "supports_tensor_out": "supports_out",
    "test_inplace_grad": "supports_inplace_autograd",
}


def translates_keywords(cls: T) -> T:
    """Let a dataclass take the older names of its fields, and ``dtypesIfX`` for any device type."""
    initialise = cls.__init__
    fields = {field.name for field in dataclasses.fields(cls)}

    @functools.wraps(initialise)
    def __init__(self: Declaration, *args: Any, **given: Any) -> None:
        for keyword in [keyword for keyword in given if keyword not in fields]:
            source = f"`{keyword}` of the operator {args[0] if args else given.get('name')!r}"
            value = given.pop(keyword)
            if OLDER_NAMES.get(keyword) in fields:
                given[OLDER_NAMES[keyword]] = value
            elif keyword.startswith(DTYPES_IF):
                device_type = keyword.removeprefix(DTYPES_IF).lower()
                canonical_name(device_type, source)  # Only a check: a vendor may register later.
                given[DTYPES_IF] = {**given.get(DTYPES_IF, {}), device_type: value}
            else:
                raise UsageError(
                    f"{source} is not a keyword of {cls.__name__}.{suggestion(keyword, fields)} "
                    "For data of your own, add a field in a subclass."
                )
        initialise(self, *args, **given)

    cls.__init__ = __init__  # type: ignore[method-assign]
    return cls
