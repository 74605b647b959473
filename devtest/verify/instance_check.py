"""Checking a candidate on one instance of its problem, inside a worker."""

import copy
import importlib.util
import operator
import os
import shutil
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping

import torch

from devtest._base import PACKAGE_FOLDER, call_journal, settings, simulation_state
from devtest._base.simulation_errors import NeedsRealGpu
from devtest._compat import torch_tensors
from devtest.errors import OpCheckWarning, UsageError
from devtest.opcheck.api import check_op
from devtest.opcheck.checks.side_effects import Mutation
from devtest.opcheck.evidence import REFUSED_VALUES
from devtest.opcheck.findings import CRASHES, Finding, OpCheckError, Report
from devtest.opcheck.refusals import is_out_of_memory, is_refusal
from devtest.opinfo.calls import location_in_operator, parameters_of
from devtest.tensors.tree import tensor_leaves
from devtest.verify.fallbacks import FallbackCounter, LaunchCounter
from devtest.verify.models import ProblemInstance
from devtest.verify.patches import FunctionSnapshot
from devtest.verify.protocol import (
    CandidateFinding,
    CheckTask,
    FallbacksFound,
    InstanceReport,
    NoVerdict,
    SizesRefused,
    Stage,
    TaskResult,
    VerifyRequest,
    format_sizes,
)

_DEVICE = "cuda"
_IMPORTS = "import devtest, torch"
_FIRST_CALL = "ModelNew on the problem's inputs"
_RESULT_TYPE = "result type"
_EXTENSION_BUILDER = "torch.utils.cpp_extension"
_HIDDEN_FOLDERS = (PACKAGE_FOLDER + os.sep, os.path.dirname(torch.__file__) + os.sep)


class InstanceCheck:
    """Runs one ``CheckTask``. Making one builds and runs the reference, and raises its errors.

    Args:
        request: The command's arguments.
        task: The instance.
        send: Passes a message to the supervisor.
    """

    def __init__(
        self, request: VerifyRequest, task: CheckTask, send: Callable[[object], object]
    ) -> None:
        self._request, self._task, self._send = request, task, send
        self._stage = Stage.REFERENCE
        self._instance = ProblemInstance(request.reference, task.sizes, request.seed)
        reference = copy.deepcopy(self._instance.reference).to(_DEVICE)
        inputs = self._instance.inputs(_DEVICE)
        versions = _versions_of(inputs)
        with torch.no_grad():
            self._result_type = _describe_type(reference(*inputs))
        self._written = list(map(operator.ne, versions, _versions_of(inputs)))
        torch.cuda.synchronize()
        self._snapshot = FunctionSnapshot(self._instance.module)

    def run(self) -> TaskResult:
        NeedsRealGpu.latest = ""
        try:
            result = self._check()
        except BaseException as error:  # Including SystemExit, which must not end the worker.
            result = self._explain(error)
        return self._finding_for_patches() or result

    def _check(self) -> TaskResult:
        instance = self._instance
        self._begin(Stage.IMPORT)
        module = instance.import_candidate(self._request.candidate)
        if not hasattr(module, "ModelNew"):
            return self._fail("import", "The candidate does not define ModelNew.")
        self._begin(Stage.CONSTRUCTION)
        trial, candidate = (instance.construct(module.ModelNew) for _ in range(2))
        trial.to(_DEVICE)
        self._begin(Stage.CHECK)
        with LaunchCounter(module) as launches:
            result = self._compare(trial, candidate)
        if isinstance(result, InstanceReport) and not launches.count:
            return result._replace(unused_kernels=launches.kernels)
        return result

    def _compare(self, trial: torch.nn.Module, candidate: torch.nn.Module) -> TaskResult:
        """Call one copy of the candidate on the problem's inputs, and search with the other."""
        failure = self._call_once(trial)
        if NeedsRealGpu.latest:
            reason = "The candidate caught that error, so what ran here is not its kernel."
            return NoVerdict(f"{NeedsRealGpu.latest} {reason}")
        if patched := self._finding_for_patches():
            return patched
        if failure and failure.check == _RESULT_TYPE:
            return InstanceReport(self._task.sizes, [failure])
        report = self._search(candidate)
        if failure and not (report.findings or report.accepted):
            return report._replace(findings=[failure])
        return report

    def _begin(self, stage: Stage) -> None:
        self._stage = stage
        self._send(stage)

    def _call_once(self, model: torch.nn.Module) -> CandidateFinding | None:
        """Run a forward pass, to see the fallbacks, and whether the candidate takes these sizes.

        Return a finding for a result of the wrong type, which the search would convert, or for a
        crash. The search describes a crash better, but may not see it again.
        """
        counter, inputs = FallbackCounter(), self._instance.inputs(_DEVICE)

        def forward() -> object:
            with torch.no_grad(), counter:
                return model(*inputs)

        call_journal.begin_search()
        try:
            result = call_journal.run_journalled(_FIRST_CALL, forward)
        except call_journal.ProcessCrash as crash:
            return self._finding(CRASHES, f"The process {crash}")
        except Exception as error:
            _require_working_device()
            if _reason_not_to_run(error):
                raise
            if _is_own_refusal(error, forward):
                raise _Refused(error) from None
            return self._finding(CRASHES, describe_error(error))
        _require_working_device()
        self._send(FallbacksFound(dict(counter.calls)))
        if (actual := _describe_type(result)) != self._result_type:
            text = f"It returns {actual}, and should return {self._result_type}."
            return self._finding(_RESULT_TYPE, text)
        return None

    def _search(self, candidate: torch.nn.Module) -> InstanceReport:
        request, instance = self._request, self._instance
        config = settings.run_config()._replace(seed=request.seed)
        with settings.use_config(config), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", OpCheckWarning)
            try:
                report = check_op(
                    instance.keeping_structure(candidate),
                    [instance.inputs(_DEVICE)],
                    torch_ref=instance.keeping_structure(instance.reference),
                    device=_DEVICE,
                    scratch=self._overwritten_parameters(candidate),
                    derivatives=request.derivatives,
                    known=request.known,
                    depth=0 if self._task.is_enlarged else request.depth,
                    slack=request.slack,
                )
            except OpCheckError as error:
                report = error.report
        warned = [str(each.message) for each in caught if each.category is OpCheckWarning]
        # The problem fixes no range of values, so the candidate has no right to refuse any.
        if reason := report.not_checked.get(REFUSED_VALUES):
            report.unmet[REFUSED_VALUES] = reason
        if self._task.is_enlarged:
            # This search leaves most checks out on purpose, since the whole one has had them.
            place = f"With {format_sizes(self._task.sizes)}, the search could not check"
            warned = [f"{place} {what}: {why}." for what, why in report.unmet.items()]
            report.unmet = {}
        return self._convert(report, warned)

    def _overwritten_parameters(self, candidate: torch.nn.Module) -> list[str]:
        """Return the candidate's names for the inputs that the reference writes to."""
        names = parameters_of(candidate.forward) or parameters_of(self._instance.reference.forward)
        return [name for name, written in zip(names, self._written, strict=False) if written]

    def _convert(self, report: Report, warned: list[str]) -> InstanceReport:
        def convert(finding: Finding) -> CandidateFinding:
            detail = finding.detail
            if finding.check == Mutation.name:  # Its advice is about arguments of check_op.
                detail = f"{detail.partition('. ')[0]}, and the reference does not."
            texts = finding.check, finding.cause, detail, finding.key, finding.input
            return CandidateFinding(*texts, self._reproduction(finding.reproduction))

        findings = [list(map(convert, each)) for each in (report.findings, report.accepted)]
        counts = dict(report.checked), dict(report.inputs), dict(report.longest)
        gaps = dict(report.not_checked), dict(report.unmet)
        return InstanceReport(self._task.sizes, findings[0], findings[1], *counts, *gaps, warned)

    def _explain(self, error: BaseException) -> TaskResult:
        if isinstance(error, _Refused):
            return SizesRefused(describe_error(error.args[0]))
        if reason := _reason_not_to_run(error):
            return NoVerdict(reason)
        if self._stage is Stage.CONSTRUCTION and _is_own_refusal(error):
            return SizesRefused(describe_error(error))
        is_exit = not isinstance(error, Exception)
        if self._stage is Stage.CHECK and not is_exit:
            # The search catches what the candidate raises, so this is not the candidate's.
            text = str(error) if isinstance(error, UsageError) else describe_error(error, ())
            return NoVerdict(f"The search could not be completed.\n{text}")
        return self._fail(
            "import" if self._stage is Stage.IMPORT else CRASHES, describe_error(error)
        )

    def _finding_for_patches(self) -> InstanceReport | None:
        if not (names := self._snapshot.replaced()):
            return None
        text = f"The candidate replaced {', '.join(names)}, so the reference cannot be trusted."
        return self._fail("shared state", text)

    def _fail(self, check: str, detail: str) -> InstanceReport:
        return InstanceReport(self._task.sizes, [self._finding(check, detail)])

    def _finding(self, check: str, detail: str) -> CandidateFinding:
        code = f"op.to({_DEVICE!r})(*(x.cuda() if torch.is_tensor(x) else x for x in inputs))"
        if self._stage is not Stage.CHECK:
            code = ""
        reproduction = self._reproduction(code) if check in (CRASHES, "import") else ""
        return CandidateFinding(check, f"while {self._stage}", detail, reproduction=reproduction)

    def _reproduction(self, code: str) -> str:
        """Make a whole program of some code that uses ``op`` and ``torch_ref``."""
        request, lines = self._request, [_IMPORTS]
        if simulation := simulation_state.enabled():
            lines.append(f"devtest.enable_sim({simulation!r})")
        files = f"{request.reference!r}, {request.candidate!r}"
        arguments = f"{files}, {self._task.sizes!r}, seed={request.seed}"
        lines.append(f"op, torch_ref, inputs = devtest.load_candidate({arguments})")
        return "\n".join([*lines, code.removeprefix(f"{_IMPORTS}\n")]).rstrip()


class _Refused(Exception):
    """The candidate's first call has rejected the instance, with the error in ``args``."""


def _versions_of(inputs: tuple[object, ...]) -> list[list[int]]:
    """Return, for each input, the counters that an in-place operator increases."""
    return [[torch_tensors.version_of(x) for x in tensor_leaves(each)] for each in inputs]


def _describe_type(value: object) -> str:
    """Describe a result without its values. A tuple and a list count as the same."""
    if isinstance(value, torch.Tensor):
        return f"a tensor on {value.device.type}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_describe_type, value))}]"
    if isinstance(value, Mapping):
        items = sorted(f"{key!r}: {_describe_type(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _require_working_device() -> None:
    try:
        torch.cuda.synchronize()
    except Exception as error:
        call_journal.abandon_process(f"could no longer use {_DEVICE}: {error}")
        raise


def _is_own_refusal(error: BaseException, rerun: Callable[[], object] | None = None) -> bool:
    """Return whether the candidate rejects the sizes, which an error in torch's checks is not."""
    if not isinstance(error, Exception) or is_out_of_memory(error):
        return False
    if location_in_operator(error) is None:  # It never ran, as when its signature is wrong.
        return False
    frame = [*traceback.walk_tb(error.__traceback__)][-1][0]
    is_in_torch_nn = frame.f_globals.get("__name__", "").startswith("torch.nn.")
    return not is_in_torch_nn and is_refusal(error, rerun)


def _reason_not_to_run(error: BaseException) -> str | None:
    """Return what this machine lacks, if that is the cause of an error."""
    if isinstance(error, NeedsRealGpu):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            return f"The candidate imports {package}, which is not installed."
    modules = {
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    }
    if _EXTENSION_BUILDER in modules:
        builder = sys.modules[_EXTENSION_BUILDER]
        has_toolkit = simulation_state.enabled() or builder.CUDA_HOME or builder.ROCM_HOME
        if not (has_toolkit and shutil.which("ninja")):
            return f"The candidate's extension needs ninja and a GPU compiler to be built: {error}"
    return None


def describe_error(error: BaseException, hidden: tuple[str, ...] = _HIDDEN_FOLDERS) -> str:
    """Return an error's traceback, without the frames of the files under ``hidden``."""
    summary = traceback.TracebackException.from_exception(error)
    hidden += (call_journal.INPUT_FILE_NAME,)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(hidden)]
    return "".join(summary.format(chain=False)).rstrip()
