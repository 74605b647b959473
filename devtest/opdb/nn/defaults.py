"""Default options for the entries of neural network operators."""

from typing import Any

from devtest.opdb.shorthand import FLOATS, FORWARD_AD
from devtest.opinfo.info import Function, OpInfo, SampleGenerator

NN_DEFAULTS: dict[str, Any] = {"dtypes": FLOATS, "supports_out": False, **FORWARD_AD}
BACKWARD_ONLY: dict[str, Any] = dict.fromkeys(FORWARD_AD, False)
"""For an operator without forward-mode derivatives."""
ONCE_DIFFERENTIABLE: dict[str, Any] = {**BACKWARD_ONLY, "supports_gradgrad": False}


def layer(name: str, ref: Function | None, inputs: SampleGenerator, **options: Any) -> OpInfo:
    """Describe an operator that by default takes floats and has no ``out=``."""
    return OpInfo(name, ref, sample_inputs_func=inputs, **NN_DEFAULTS | options)


def functional(name: str, ref: Function | None, inputs: SampleGenerator, **options: Any) -> OpInfo:
    """Describe an operator of ``torch.nn.functional``, with the defaults of ``layer``."""
    return layer(f"nn.functional.{name}", ref, inputs, **options)
