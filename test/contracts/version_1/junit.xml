<?xml version='1.0' encoding='utf-8'?>
<testsuites name="devtest" tests="6" failures="1" errors="1" time="0.016"><testsuite name="suite.py" tests="6" failures="1" errors="1" skipped="2" time="0.028" timestamp="2027-01-02T17:57:02"><testcase classname="suite.TestOutcomesCPU" name="test_fails_as_expected_cpu" time="0.002"><skipped message="expected failure" /></testcase><testcase classname="suite.TestOutcomesCPU" name="test_is_skipped_cpu" time="0.000"><skipped message="Only runs on cuda" /></testcase><testcase classname="suite.TestOutcomesCPU" name="test_passes_neg_cpu_int8" time="0.014" /><testcase classname="suite.TestOutcomesCPU" name="test_fails_cpu" time="0.009"><failure message="Tensor-likes are not close!&#10;Mismatched elements: 2 / 2 (100.0%)&#10;Greatest absolute difference: 1 at index (0,) (up to 1e-05 allowed): 1 vs 0&#10;Greatest relative difference: inf at index (0,) (up to 1.3e-06 allowed)&#10;Tolerance: the float32 default." type="AssertionError">(size=2)
Traceback (most recent call last):
  File "suite.py", line 20, in test_fails
    self.assertEqual(torch.ones(2), torch.zeros(2))
AssertionError: Tensor-likes are not close!
Mismatched elements: 2 / 2 (100.0%)
Greatest absolute difference: 1 at index (0,) (up to 1e-05 allowed): 1 vs 0
Greatest relative difference: inf at index (0,) (up to 1.3e-06 allowed)
Tolerance: the float32 default.
Rerun: devtest run suite.py::TestOutcomesCPU.test_fails_cpu
</failure></testcase><testcase classname="suite.TestOutcomesCPU" name="test_passes_neg_cpu_float32" time="0.002" /><testcase classname="suite.TestOutcomesCPU" name="test_raises_cpu" time="0.001"><error message="'absent'" type="KeyError">Traceback (most recent call last):
  File "suite.py", line 24, in test_raises
    raise KeyError("absent")
KeyError: 'absent'
Rerun: devtest run suite.py::TestOutcomesCPU.test_raises_cpu
</error><system-out>some output
</system-out></testcase></testsuite></testsuites>
