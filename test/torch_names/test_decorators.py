from unittest import mock

import pytest
import torch
from harness import run

import devtest


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


def test_a_taken_port_is_retried_ten_times():
    taken = RuntimeError("code: -98, message: address already in use")
    assert devtest.retry_on_connect_failures(mock.Mock(side_effect=[taken] * 9 + [7]))() == 7
    with pytest.raises(RuntimeError, match=r"Failing after 10 retries with error: code: -98"):
        devtest.retry_on_connect_failures(mock.Mock(side_effect=[taken] * 10 + [7]))()


def test_other_errors_are_retried_only_if_named():
    outcomes = [RuntimeError("a real bug"), 7]
    with pytest.raises(RuntimeError, match="a real bug"):
        devtest.retry_on_connect_failures(mock.Mock(side_effect=outcomes))()
    retry = devtest.retry_on_connect_failures(connect_errors=(devtest.CONNECT_TIMEOUT, "bug"))
    assert retry(mock.Mock(side_effect=outcomes))() == 7


def test_coalescedonoff_runs_both_ways_and_says_which_failed():
    seen = []
    source = """
        class T(TestCase):
            @devtest.coalescedonoff
            @devtest.dtypes(torch.int8)
            def test_it(self, device, dtype, coalesced):
                seen.append((device, dtype, coalesced))
                assert coalesced
        devtest.instantiate_device_type_tests(T, globals(), only_for="cpu")
    """
    outcomes = run(source, seen=seen)
    assert seen == [("cpu", torch.int8, True), ("cpu", torch.int8, False)]
    assert "With coalesced=False." in outcomes.texts["TCPU.test_it_cpu_int8"]


def test_markers_set_torchs_attributes_and_skip_nothing():
    @devtest.skipCUDAMemoryLeakCheckIf(False)
    @devtest.skipCUDAMemoryLeakCheckIf(True)
    @devtest.skipCUDANonDefaultStreamIf(True)
    def test():
        return "ran"

    assert vars(test) == {"_do_cuda_memory_leak_check": False, "_do_cuda_non_default_stream": False}
    assert test() == "ran"
    strict = devtest.markDynamoStrictTest(nopython=True)(type("T", (), {}))
    assert (strict.dynamo_strict, strict.dynamo_strict_nopython) == (True, True)
    assert devtest.unMarkDynamoStrictTest()(strict).dynamo_strict is False


def test_a_strict_test_raises_dynamos_errors():
    from torch._dynamo import config

    with config.patch(suppress_errors=True):
        assert devtest.markDynamoStrictTest(lambda: config.suppress_errors)() is False
        assert config.suppress_errors
