"""Finding which of torch's core ATen operators are reached by an entry's samples."""

import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from devtest.opinfo.ops_decorator import preferred_dtype


def core_operators():
    found = set()
    for schema in torch._C._jit_get_all_schemas():
        namespace, name = schema.name.split("::")
        if namespace == "aten":
            overload = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
            if torch.Tag.core in overload.tags:
                found.add(overload)
    return found


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func)
        return func(*args, **(kwargs or {}))


def reached_by(op):
    """Return the ATen operators in an entry's forward and backward, but not in making samples."""
    dtype, recorder = preferred_dtype(op, "cpu"), OpRecorder()
    grad = dtype in op.supported_backward_dtypes("cpu")
    for sample in op.sample_inputs("cpu", dtype, requires_grad=grad):
        own = sample.transform(lambda x: x.clone() if torch.is_tensor(x) else x)
        # Without autograd, a composite operator is seen before it is decomposed.
        with warnings.catch_warnings(action="ignore"), recorder, torch.inference_mode():
            op(own.input, *own.args, **own.kwargs)
        with warnings.catch_warnings(action="ignore"), recorder:
            output = op(sample.input, *sample.args, **sample.kwargs)
        picked = torch.utils._pytree.tree_leaves(sample.output_process_fn_grad(output))
        roots = [y for y in picked if getattr(y, "requires_grad", False)]
        seeds = list(map(torch.ones_like, roots))
        with recorder:
            torch.autograd.backward(roots, seeds)
    return recorder.seen
