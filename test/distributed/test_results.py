import json

from devtest._base.events import DeviceFaultNote, FailureInfo, UnsupportedReason
from devtest.distributed.results import RankMessage, RankResult, RankStatus, combine_results


def finished(rank, *messages):
    return RankResult(rank, [*messages, RankMessage(RankStatus.FINISHED)], exit_code=0)


def test_a_device_fault_in_a_rank_reaches_the_parent_even_under_torchrun():
    error = RuntimeError("illegal memory access")
    error.add_note(DeviceFaultNote("The device is unusable."))
    result = finished(1, RankMessage.from_exception(error, "its traceback"))
    received = RankResult.from_json(json.loads(json.dumps(vars(result))))
    assert received == result
    raised = combine_results([finished(0), received])
    assert FailureInfo.from_exception("error", raised, "").device_fault


def test_a_skip_for_a_missing_kernel_is_still_recognizable_in_the_parent():
    skip = RankMessage(RankStatus.SKIP, UnsupportedReason.because("no kernel"))
    reason = str(combine_results([finished(0, skip), finished(1, skip)]))
    assert (type(reason), reason) == (UnsupportedReason, "Unsupported: no kernel")
