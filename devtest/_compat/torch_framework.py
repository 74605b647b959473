"""The private parts of torch's own test framework that a run on a vendor's device changes.

Nothing here imports that framework, or torch. Each function is given what it works on.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

__unittest = __tracebackhide__ = True

PACKAGE = "torch.testing._internal"
COMMON_UTILS = f"{PACKAGE}.common_utils"
COMMON_DEVICE_TYPE = f"{PACKAGE}.common_device_type"
OPINFO = f"{PACKAGE}.opinfo.core"
COMPARISON = "torch.testing._comparison"

DTYPES_METHOD = "_get_dtypes"
"""The class method that returns the dtypes which a template has on a device class."""
STOP_METHOD = "_should_stop_test_suite"
"""The method by which a test case ends the whole run after a fault on CUDA."""


class Patches(contextlib.ExitStack):
    """Changes to modules and classes, which are undone when the stack is closed."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Give ``owner`` an attribute, which need not exist yet."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send the calls of a function or a method to ``wrapper(original, *args, **kwargs)``."""
        member = inspect.getattr_static(owner, name)
        original = member.__func__ if isinstance(member, classmethod) else member

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(owner, name, wrapped if member is original else classmethod(wrapped))


def generated_arguments(member: object) -> dict[str, Any] | None:
    """Return what a test that torch has generated passes to its template, or None for any other."""
    if inspect.isfunction(member) and member.__code__.co_name == "instantiated_test":
        return dict(member.__defaults__[0]) if member.__defaults__ else None
    return None


def unresolve_privateuse1(base: Any) -> None:
    """Undo ``PrivateUse1TestBase.setUpClass``, which gives that class its back end's name."""
    base.device_type = "privateuse1"
    if "primary_device" in vars(base):
        del base.primary_device
