"""Checks that are functions and not methods: of gradients, factories and reference cycles."""

import contextlib
import gc
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from devtest._compat.torch_subclasses import tree_leaves
from devtest._compat.torch_tensors import coo_entries
from devtest.core.testcase import TestCase
from devtest.numerics.gradient_checks import gradcheck, gradgradcheck

__unittest = __tracebackhide__ = True

_SHAPE = (2, 3)


def _assertGradAndGradgradChecks(
    test_case: TestCase, apply_fn: Callable[..., Any], inputs: Any, **kwargs: Any
) -> None:
    """Assert that a function passes ``gradcheck`` and ``gradgradcheck``.

    Args:
        test_case: The running test.
        apply_fn: The function.
        inputs: Its argument, or a tuple of its arguments.
        **kwargs: Passed to both checks.
    """
    for check in (gradcheck, gradgradcheck):
        test_case.assertTrue(check(apply_fn, inputs, **kwargs), f"{check.__name__} failed.")


def outs_and_grads(
    fn: Callable[..., Any], graph_inps: Sequence[Any], inps: Any
) -> tuple[Any, list[torch.Tensor | None]]:
    """Return a function's result, and the gradients of the sum of all its outputs.

    Args:
        fn: The function.
        graph_inps: Its arguments.
        inps: The leaf tensors, in any containers, whose ``grad`` is returned and then cleared.
    """
    result = fn(*graph_inps)
    for output in filter(torch.is_tensor, tree_leaves(result)):
        if output.requires_grad:
            output.sum().backward(retain_graph=True)
    leaves = list(filter(torch.is_tensor, tree_leaves(inps)))
    gradients = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return result, gradients


def compare_equal_outs_and_grads(
    test: TestCase, m1: Callable[..., Any], m2: Callable[..., Any], inps: Sequence[Any]
) -> None:
    """Assert that two functions give equal results, and equal gradients for their inputs.

    Args:
        test: The running test.
        m1: The first function or module.
        m2: The second one.
        inps: The arguments for both.
    """
    first, second = (outs_and_grads(function, inps, inps) for function in (m1, m2))
    test.assertEqual(first[0], second[0], "The outputs differ.")
    test.assertEqual(first[1], second[1], "The gradients differ.")


def do_test_dtypes(
    self: TestCase, dtypes: Iterable[torch.dtype], layout: torch.layout, device: torch.device
) -> None:
    """Assert that ``torch.zeros`` gives the dtype, layout and device that it is asked for.

    Args:
        self: The running test.
        dtypes: The dtypes to try. float16 is left out.
        layout: The layout.
        device: The device, with its index if it has one.
    """
    for dtype in dtypes:
        if dtype is not torch.float16:
            made = torch.zeros(_SHAPE, dtype=dtype, layout=layout, device=device)
            self.assertEqual((made.dtype, made.layout, made.device), (dtype, layout, device))


def do_test_empty_full(
    self: TestCase, dtypes: Iterable[torch.dtype], layout: torch.layout, device: torch.device | None
) -> None:
    """Assert that ``empty`` and ``full`` honour their arguments, in every form of the call.

    Args:
        self: The running test.
        dtypes: The dtypes to try. For float16, ``full`` is left out.
        layout: The layout. For sparse COO, ``full`` is left out.
        device: The device, with its index if it has one, or None for the default.
    """
    for made in (torch.empty(_SHAPE), torch.full(_SHAPE, -5.0)):
        expected = (_SHAPE, torch.get_default_dtype(), torch.strided, False)
        self.assertEqual((made.shape, made.dtype, made.layout, made.requires_grad), expected)
    for dtype in dtypes:
        can_fill = dtype is not torch.float16 and layout is not torch.sparse_coo
        for requires_grad in {False, dtype.is_floating_point}:
            options = {"layout": layout, "device": device, "requires_grad": requires_grad}
            _check_factory(self, "empty", dtype, options)
            if can_fill:
                _check_factory(self, "full", dtype, options)


def _check_factory(test: TestCase, name: str, dtype: torch.dtype, options: dict[str, Any]) -> None:
    """Check the function ``name``, its ``out=`` and ``_like`` forms, and its ``new_`` method."""
    device, layout = options["device"], options["layout"]
    values = iter(range(3, 10))  # Each call has its own, so that none passes with old contents.

    def check(call: Callable[..., Any], first: Any, dtype_made: torch.dtype, **given: Any) -> Any:
        fill = [next(values)] if name == "full" else []
        made = call(first, *fill, **given)
        note = f"In {call.__name__} with {dtype} and the keywords {list(given)}."
        expected = (_SHAPE, dtype_made, layout, given.get("requires_grad", False))
        test.assertEqual((made.shape, made.dtype, made.layout, made.requires_grad), expected, note)
        if made.is_cuda and device is not None:
            test.assertEqual(made.device, device, note)
        if fill:
            test.assertEqual(made, torch.empty_like(made).fill_(*fill), note)
        return made

    function, like = getattr(torch, name), getattr(torch, f"{name}_like")
    source = check(function, _SHAPE, dtype, dtype=dtype, **options)
    check(function, _SHAPE, dtype, out=source.new(), **options)
    method = getattr(source, f"new_{name}")
    integers = {"dtype": torch.int64, "device": device, "requires_grad": False}
    check(method, _SHAPE, dtype)
    check(method, _SHAPE, torch.int64, **integers)
    check(like, source, dtype)
    check(like, source, torch.int64, layout=layout, **integers)


def is_coalesced_indices(s: torch.Tensor) -> bool:
    """Return whether the indices of a COO tensor are sorted and distinct, whatever its flag says.

    Args:
        s: A sparse COO tensor.
    """
    indices = coo_entries(s)[0].T.tolist()
    return all(first < second for first, second in itertools.pairwise(indices))


@contextlib.contextmanager
def check_leaked_tensors(limit: int = 1, matched_type: type = torch.Tensor) -> Iterator[list[Any]]:
    """Find the tensors that a ``with`` block leaves in reference cycles, and warn of them.

    It yields a list, which has those tensors after the block. The test asserts that it is empty.

    Args:
        limit: For how many of them the warning says what refers to them.
        matched_type: The class to look for.
    """
    leaked: list[Any] = []
    gc.collect()
    flags, start = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        yield leaked
        gc.collect()
    finally:
        gc.set_debug(flags)
        garbage = gc.garbage[start:]
        del gc.garbage[start:]
    # isinstance would raise for a weak proxy whose object is gone.
    leaked += [each for each in garbage if issubclass(type(each), matched_type)]
    if leaked:
        lines = [
            f"{len(leaked)} tensors were found in the garbage, so a reference cycle held them."
        ]
        lines += [_describe_holders(each, garbage) for each in leaked[:limit]]
        warnings.warn("\n".join(lines), stacklevel=3)


def _describe_holders(leaked: object, garbage: list[object]) -> str:
    holders = (each for each in garbage if any(x is leaked for x in gc.get_referents(each)))
    kinds = ", ".join(sorted({type(holder).__name__ for holder in holders}))
    return f"A {type(leaked).__name__} is referred to by: {kinds}."
