"""Making the entries of random operators repeat, so that a test can compare two of their calls."""

import functools
import inspect
from typing import Any

import torch

from devtest._base import settings
from devtest.opinfo.calls import parameters_of
from devtest.opinfo.info import Function, OpInfo
from devtest.torch_names.decorators import freeze_rng_state

_RANDOM_FOR_OTHER_ARGUMENTS = {
    "nn.functional.feature_alpha_dropout",
    "nn.functional.fractional_max_pool2d",
    "nn.functional.fractional_max_pool3d",
    "nn.functional.multi_head_attention_forward",
    "nn.functional.rrelu",
    "nn.functional.scaled_dot_product_attention",
}
"""The operators that draw no numbers for their samples, but may for the arguments of a test."""


def make_repeatable(op: OpInfo) -> None:
    """If an operator can draw random numbers, seed each call of its function and its methods."""
    if op.is_random or op.name in _RANDOM_FOR_OTHER_ARGUMENTS:
        for form in ("op", "method_variant", "inplace_variant"):
            if function := getattr(op, form):
                setattr(op, form, _seeded(function))


def _seeded(function: Function) -> Function:
    """Wrap a function so that it draws from the run's seed, and then restores the generators.

    ``OpSuite`` uses that seed too. With a constant one, it would check the same draws in every run.
    """

    @functools.wraps(function)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # A graph cannot hold the seeding.
            return function(*args, **kwargs)
        with freeze_rng_state():
            torch.manual_seed(settings.run_config().seed)
            return function(*args, **kwargs)

    if inspect.isbuiltin(function):  # It has no signature, and reports need its parameters' names.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in parameters_of(function)]
        vars(seeded)["__signature__"] = inspect.Signature(parameters)
    return seeded
