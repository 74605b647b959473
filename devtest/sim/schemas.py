"""What a kernel needs to know about its operator, read once from the schema."""

import functools
from typing import NamedTuple

import torch
from torch._ops import OpOverload

from devtest.sim import asserts

# CUDA's kernels move these inputs to the device themselves.
_FROM_HOST = {
    ("index", "indices"),
    ("_index_put_impl_", "indices"),
    ("bernoulli_", "p"),
    ("_ctc_loss", "input_lengths"),
    ("_ctc_loss", "target_lengths"),
    ("_ctc_loss_backward", "input_lengths"),
    ("_ctc_loss_backward", "target_lengths"),
}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Parameter(NamedTuple):
    name: str
    is_tensor: bool
    is_written: bool
    may_be_on_host: bool
    is_checked: bool


class Schema(NamedTuple):
    name: str
    parameters: dict[str, Parameter]
    waits: bool
    """Whether the host needs a value from the device before the operator can return."""
    is_random: bool
    has_checks: bool


@functools.cache
def schema_of(op: OpOverload) -> Schema:
    name, parameters = op.overloadpacket.__name__, {}
    for argument in op._schema.arguments:
        is_written = bool(argument.alias_info and argument.alias_info.is_write)
        parameters[argument.name] = Parameter(
            argument.name,
            is_tensor=str(argument.type) in ("Tensor", "Optional[Tensor]"),
            is_written=is_written,
            may_be_on_host=(name, argument.name) in _FROM_HOST,
            is_checked=not is_written and asserts.is_checked(name, argument.name),
        )
    return Schema(
        name,
        parameters,
        # Indexing has the tag for the sake of masks alone.
        waits=name != "index" and not _WAITING_TAGS.isdisjoint(op.tags),
        is_random="generator" in parameters or torch.Tag.nondeterministic_seeded in op.tags,
        has_checks=any(parameter.is_checked for parameter in parameters.values()),
    )
