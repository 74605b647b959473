"""Refusing inductor in words, where it would fail with ``KeyError: 'sim'``."""

from typing import Any, NoReturn

from devtest.sim.indices import NAME

# What inductor looks up in a back end's device module, as it starts.
HOOKS = ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen")


class _Refusal:
    supports_caching = False

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            'inductor cannot generate code for sim. Compile with backend="aot_eager" there.'
        )

    create = classmethod(__new__)


def hook() -> type:
    from torch._inductor.codegen import common

    common.register_device_op_overrides(NAME, common.DeviceOpOverrides())
    return _Refusal
