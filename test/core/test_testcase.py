import os

from devtest import TestCase


def test_both_streams_come_back_however_the_process_ends():
    code = "import os; os.write(1, os.environ['WORD'].encode()); os.write(2, b'\\xff'); os._exit(3)"
    env = {**os.environ, "WORD": "out"}
    assert TestCase.run_process_no_exception(code, env=env) == (b"out", b"\xff")


def test_api_usage_is_switched_on_for_the_child_alone():
    code = "import os, sys; sys.exit(os.environ['PYTORCH_API_USAGE_STDERR'])"
    assert TestCase.runWithPytorchAPIUsageStderr(code).strip() == "1"
    assert "PYTORCH_API_USAGE_STDERR" not in os.environ


def test_stderr_may_hold_any_bytes():
    code = "import os, sys; os.write(2, b'\\xff '); sys.exit('\\u6f22')"
    assert TestCase.runWithPytorchAPIUsageStderr(code).strip() == "\\xff 漢"
