"""The defaults that the entries of this package share."""

from typing import Any

from devtest.opdb.shorthand import FLOATS, FORWARD_AD
from devtest.opinfo.info import Function, OpInfo, SampleGenerator

USUAL: dict[str, Any] = {"dtypes": FLOATS, "supports_out": False, **FORWARD_AD}
BACKWARD_ONLY: dict[str, Any] = dict.fromkeys(FORWARD_AD, False)
"""For an operator without forward-mode derivatives."""
ONCE_DIFFERENTIABLE: dict[str, Any] = {**BACKWARD_ONLY, "supports_gradgrad": False}


def layer(name: str, ref: Function | None, inputs: SampleGenerator, **options: Any) -> OpInfo:
    """Describe an operator that takes floats and no ``out=``, unless the options say otherwise."""
    return OpInfo(name, ref, sample_inputs_func=inputs, **USUAL | options)


def functional(name: str, ref: Function | None, inputs: SampleGenerator, **options: Any) -> OpInfo:
    """Describe such an operator of ``torch.nn.functional``."""
    return layer(f"nn.functional.{name}", ref, inputs, **options)
