"""``@cases``."""

import dataclasses
import functools
import inspect
import os
import unittest
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from devtest._base import introspection
from devtest._base.introspection import parameter_names
from devtest.core.generation.axes import Axis, ParamSet, Template
from devtest.core.generation.variants import dtypes_in
from devtest.core.marks import Decorator, Function, Mark, MarkContext, decorator_factory
from devtest.core.testcase import TestCase
from devtest.declarative.files.case import Case
from devtest.declarative.files.mistakes import Suspect, WatchedCase, suspects_in
from devtest.declarative.files.records import Record, records_in
from devtest.devices.registry import device_types, devices_of
from devtest.errors import UsageError, suggestion
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True


@decorator_factory
def cases(path: str | os.PathLike[str], *, indices: str | Iterable[str] = ()) -> Axis:
    """Generate one test for each record of a file, which the template takes as ``case``.

    The file is JSON, JSON Lines, TOML or YAML, and ``path`` starts from the folder of the file that
    calls this. A record's ``name`` goes into the test's. Its ``dtypes`` and ``skip`` make skips.
    ``indices`` adds to the keys whose tensors are int64, such as ``index`` and ``expected_arg``.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{path!r:.40} is not a path.\nFor values in the code, use @parametrize.")
    records = records_in(_folder_of_caller() / path)
    indices = [indices] if isinstance(indices, str) else list(indices)
    for key in indices:
        if not any(key in record.fields for record in records):
            known = {name for record in records for name in record}
            raise UsageError(f"No record has the index key {key!r}.{suggestion(key, known)}")
    marks = (_Binding(indices),)
    return _Cases([ParamSet(record.label, {"case": record}, marks) for record in records])


def _folder_of_caller() -> Path:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("devtest."):
        frame = frame.f_back
    file = frame and frame.f_globals.get("__file__")
    return Path(file).absolute().parent if file else Path.cwd()


@dataclasses.dataclass(frozen=True, eq=False)
class _Cases(Axis):
    rows: Sequence[ParamSet]

    def options(self, site: Template) -> Sequence[ParamSet]:
        if not ("case" in parameter_names(site.template) or _takes_any_keyword(site.template)):
            raise UsageError("has @cases but takes no `case` argument.\nAdd it, or remove @cases.")
        return self.rows


def _takes_any_keyword(function: Function) -> bool:
    parameters = introspection.signature(function, follow_wrapped=False).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


@dataclasses.dataclass(frozen=True, eq=False)
class _Binding(Mark):
    """Gives a test its record as a ``Case``, once its device and dtype are known."""

    indices: Collection[str]

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        record: Record = context.arguments["case"]
        dtypes = [each for each in dtypes_in(context.arguments) if isinstance(each, torch.dtype)]
        dtypes = dtypes or [torch.get_default_dtype()]
        suspects = list(suspects_in(record.fields))
        if not any(suspect.is_certain for suspect in suspects):
            if record.skip:
                return [unittest.skip(record.skip)]
            if record.dtypes is not None and not record.dtypes.issuperset(dtypes):
                names = ", ".join(map(dtype_name, dtypes))
                return [unittest.skip(f"The record's `dtypes` leave out {names}")]
        return [functools.partial(self._with_case, context, dtypes[0], suspects)]

    def _with_case(
        self, context: MarkContext, dtype: torch.dtype, suspects: list[Suspect], function: Function
    ) -> Function:
        @functools.wraps(function)
        def test(owner: unittest.TestCase, /, *, case: Record, **arguments: Any) -> Any:
            judge = owner if isinstance(owner, TestCase) else TestCase()
            try:
                setting = case, judge, _device_of(context), dtype, self.indices
                if suspects:
                    call = functools.partial(function, owner, **arguments)
                    return WatchedCase(*setting).run_test(call, suspects)
                return function(owner, case=Case(*setting), **arguments)
            except unittest.SkipTest:
                raise
            except Exception as error:
                error.add_note(case.describe())
                raise

        return test


def _device_of(context: MarkContext) -> str:
    if device := context.arguments.get("device"):
        return str(device)
    return devices_of(device_types()[context.device_type or "cpu"])[0]
