"""What can be said of a test without running it."""

import inspect
import reprlib
from typing import Any

import torch

from devtest._base.events import Outcome, TestDescription, TestParams
from devtest.core.expectations import expectations_for, find_skip
from devtest.core.generation.axes import Axis
from devtest.core.generation.variants import dtypes_in, variant_of
from devtest.core.marks import Misuse, class_marks, device_type_of, marks_of
from devtest.core.testcase import TestCase
from devtest.expectations.entries import XFAIL
from devtest.runner.supervisor.discovery import shown
from devtest.runner.worker.collection import Entry
from devtest.tensors.dtype_sets import dtype_name


def facets_of(entry: Entry) -> TestParams:
    if not issubclass(entry.cls, TestCase):  # No expectation could apply to it.
        return TestParams()
    variant = variant_of(entry.cls, entry.method)
    if variant is None:
        return TestParams(device_type_of(entry.cls, {}) or "")
    arguments = variant.arguments
    dtypes = (dtype_name(d) for d in dtypes_in(arguments) if isinstance(d, torch.dtype))
    device = variant.site.device_type or device_type_of(entry.cls, arguments)
    op = getattr(arguments.get("op"), "full_name", "")
    return TestParams(device or "", ",".join(dtypes), str(op))


def describe(file: str, entry: Entry) -> TestDescription:
    variant = variant_of(entry.cls, entry.method)
    function = variant.site.template if variant else getattr(entry.cls, entry.method, None)
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    location = f"{shown(code.co_filename)}:{code.co_firstlineno}" if code else file
    if variant is None:
        return TestDescription(file, entry.name, entry.name, location, {}, *_prospect(entry))
    site = variant.site
    arguments = {"device": site.device_type} if site.device_type else {}
    parameters = {key: shown_value(value) for key, value in (arguments | variant.arguments).items()}
    template = f"{site.class_name}.{site.test_name}"
    return TestDescription(file, entry.name, template, location, parameters, *_prospect(entry))


def _prospect(entry: Entry) -> tuple[Outcome | None, str]:
    """Return the outcome that decorators have settled or announced, and the reason."""
    cls, variant = entry.cls, variant_of(entry.cls, entry.method)
    method = getattr(cls, entry.method, None)
    marks = [m for o in variant.options for m in o.marks] if variant else marks_of(method)
    for mark in (*marks, *(() if variant else class_marks(cls))):
        if isinstance(mark, Misuse):
            return "error", " ".join(f"It {mark.complaint}".splitlines())
        if isinstance(mark, Axis) and not (method and mark.runs_uninstantiated(cls, method)):
            return "error", "It is a template, but its class was never instantiated."
    entries = []
    if issubclass(cls, TestCase):
        test = cls(entry.method)
        method, entries = test._resolved_method(), expectations_for(test)
    for holder in (cls, method):
        if getattr(holder, "__unittest_skip__", False):
            return "skipped", str(getattr(holder, "__unittest_skip_why__", ""))
    if skip := find_skip(entries):
        return "skipped", skip.reason
    if reasons := [each.reason for each in entries if each.kind == XFAIL]:
        return "expected_failure", "; ".join(reasons)
    if any(getattr(holder, "__unittest_expecting_failure__", False) for holder in (cls, method)):
        return "expected_failure", ""
    return None, ""


def shown_value(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, str) and value.isidentifier():
        return value
    if isinstance(value, torch.Tensor):
        return f"tensor({dtype_name(value.dtype)}, {list(value.shape)})"
    name = getattr(value, "full_name", None) or getattr(value, "__name__", None)
    return name if isinstance(name, str) else " ".join(reprlib.repr(value).split())
