"""torch's own OpInfo objects. Importing them changes global state, so it happens in a process."""

import json

from harness import python, write

SOURCE = """
    import json
    import numpy as np
    from torch.testing._internal import common_device_type as theirs
    from torch.testing._internal.common_dtype import custom_types
    from torch.testing._internal.opinfo.core import DecorateInfo, UnaryUfuncInfo

    def sine(name, error, *decorators):
        return UnaryUfuncInfo(
            "sin",
            variant_test_name=name,
            op=lambda x: torch.sin(x) * (1 + error),
            ref=np.sin,
            dtypes=custom_types(torch.float32),
            decorators=decorators,
        )

    loose = theirs.toleranceOverride({torch.float32: theirs.tol(1e-2, 1e-2)})
    OPS = [
        sine("right", 0),
        sine("wrong", 1e-3),
        sine("loose", 1e-3, loose),
        sine("loose_there", 1e-3, DecorateInfo(loose, "TestCommon", "test_numpy_ref")),
        sine("xfail_there", 1, DecorateInfo(unittest.expectedFailure, "TestCommon")),
        sine("skipped_here", 1, DecorateInfo(unittest.skip("no"), "TestMine")),
        sine("not_on_cpu", 1, theirs.skipCPUIf(True, "no")),
    ]

    class TestMine(TestCase):
        @devtest.ops(OPS)
        def test_own(self, device, dtype, op):
            for sample in op.sample_inputs(device, dtype):
                self.assertEqual(op(sample.input), sample.input.sin())

    class TestSuite(devtest.OpSuite):
        op_list = OPS
        vars().update({k: None for k in vars(devtest.OpSuite) if k.startswith("test_")})
        del test_samples

    devtest.instantiate_device_type_tests(TestMine, globals(), only_for="cpu")
    devtest.instantiate_device_type_tests(TestSuite, globals(), only_for="cpu")
    kinds = {}
    for cls in (TestMineCPU, TestSuiteCPU):
        for name in unittest.TestLoader().getTestCaseNames(cls):
            result = cls(name).run()
            kind = "skip" if result.skipped else "pass" if result.wasSuccessful() else "fail"
            kinds[name.removesuffix("_cpu_float32").replace("_sin_", " ")] = kind
    print(json.dumps(kinds))
    raise SystemExit
"""


def test_their_skips_and_tolerances_carry_over(tmp_path):
    done = python(tmp_path, write(tmp_path, SOURCE))
    assert done.returncode == 0, done.stderr
    expected = {
        "right": ("pass", "pass"),
        "wrong": ("fail", "fail"),
        "loose": ("pass", "pass"),
        "loose_there": ("fail", "pass"),
        "xfail_there": ("fail", "skip"),
        "skipped_here": ("skip", "fail"),
        "not_on_cpu": ("skip", "skip"),
    }
    kinds = json.loads(done.stdout)
    found = {name: (kinds[f"test_own {name}"], kinds[f"test_samples {name}"]) for name in expected}
    assert found == expected
