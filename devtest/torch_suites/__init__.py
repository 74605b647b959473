"""Running suites that still import torch's framework on a vendor's device, without editing them.

A runner enters ``adapting`` if it was given a device or an expectations file. Each module of
torch's framework is then changed as soon as the user's code has imported it, and so before a
vendor's own patches, which take precedence.

- ``generation`` makes torch's generator produce the classes of the requested devices, and labels
  each test with a ``Variant``, by which the runners select and describe it.
- ``also_runs`` lifts torch's decorators for a device that runs another type's tests.
- ``execution`` runs torch's ``TestCase`` through devtest's expectations and checks.

This module is cheap to import. The others are imported only together with torch's framework.
"""

import contextlib
import pkgutil
from collections.abc import Iterator, Sequence
from types import ModuleType

from devtest._base.import_hooks import after_import
from devtest._compat import torch_framework
from devtest._compat.torch_framework import Patches

_ADAPTERS = {
    torch_framework.COMMON_UTILS: ["execution:adapt_test_case", "generation:adapt_parametrization"],
    torch_framework.COMMON_DEVICE_TYPE: [
        "execution:leave_errors_unwrapped",
        "generation:adapt_generator",
        "also_runs:adapt_decorators",
    ],
    torch_framework.OPINFO: ["also_runs:adapt_operators"],
}
"""For each module of torch's framework, the functions that take it and the ``Adaptation``."""


class Adaptation(Patches):
    """The changes that one run has made to torch's framework.

    Attributes:
        devices: The names of the only types to generate classes for. If empty, torch chooses.
        test_case: torch's ``TestCase``, once it has been adapted.
    """

    current: "Adaptation | None" = None

    def __init__(self, devices: Sequence[str]) -> None:
        super().__init__()
        self.devices = devices
        self.test_case: type | None = None

    def adapt(self, module: ModuleType) -> None:
        """Change one of the framework's modules, which has just been imported."""
        if Adaptation.current is self:  # An import hook outlasts its run.
            for adapter in _ADAPTERS[module.__name__]:
                pkgutil.resolve_name(f"{__name__}.{adapter}")(module, self)


@contextlib.contextmanager
def adapting(devices: Sequence[str]) -> Iterator[None]:
    """Adapt torch's framework for the length of a block, if it is imported before the block ends.

    Args:
        devices: The device types that the run is for, or none for those that torch chooses. Inside
            another such block, the outer one's stay in effect.
    """
    if Adaptation.current:
        yield
        return
    with Adaptation(devices) as adaptation:
        adaptation.set(Adaptation, "current", adaptation)
        for name in _ADAPTERS:
            after_import(name, adaptation.adapt)
        yield


def is_adapted(cls: type) -> bool:
    """Return whether a class derives from torch's ``TestCase``, and this run has adapted that."""
    base = Adaptation.current.test_case if Adaptation.current else None
    return base is not None and issubclass(cls, base)
