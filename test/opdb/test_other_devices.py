"""The database on a device with unverified dtypes, and with bugs planted in its kernels."""

import json

from harness import python, write

SOURCE = """
    import dataclasses, json

    def planted(name, variant, kernel):
        [op] = [op for op in devtest.op_db if op.full_name == name]

        def function(x, *args, **kwargs):
            return (op.op if x.is_cpu else kernel)(x, *args, **kwargs)

        return dataclasses.replace(op, op=function, variant_test_name=variant)

    def missing(*args, **kwargs):
        raise NotImplementedError("no kernel")

    def needing_contiguity(x):
        torch._check(x.is_contiguous(), lambda: "launch went wrong")
        return x.sin()

    class TestIt(devtest.OpSuite):
        op_list = [
            planted("sin", "right", torch.sin),
            planted("sin", "missing", missing),
            planted("sin", "wide", lambda x: x.sin().double()),
            planted("sin", "strict", needing_contiguity),
            planted("t", "copy", lambda x: x.t().clone()),
            *(op for op in devtest.op_db if op.name == "native_batch_norm"),
            planted("gather", "right", torch.gather),
            planted("gather", "missing", missing),
        ]

    devtest.instantiate_device_type_tests(TestIt, globals())
    kinds = {}
    for name in unittest.TestLoader().getTestCaseNames(TestItSIM):
        if name.startswith(("test_samples", "test_layouts", "test_errors", "test_arguments_n")):
            if name.endswith(("_float32", "_sim")):
                result = TestItSIM(name).run()
                reason = result.skipped[0][1] if result.skipped else None
                kinds[name[5:].partition("_sim")[0]] = reason or result.wasSuccessful()
    print(json.dumps(kinds))
    raise SystemExit
"""


def test_missing_kernels_are_distinguished_from_wrong_ones(tmp_path):
    done = python(tmp_path, write(tmp_path, SOURCE), PYTORCH_TESTING_DEVICE_ONLY_FOR="sim")
    assert done.returncode == 0, done.stderr
    expected = {
        "samples_sin_right": True,
        "layouts_sin_right": True,
        "samples_sin_missing": "Unsupported: no kernel",
        "layouts_sin_missing": "Unsupported: no kernel",
        "samples_sin_wide": False,
        "samples_sin_strict": True,
        "layouts_sin_strict": False,
        "samples_t_copy": False,
        "errors_gather_right": True,
        "arguments_native_batch_norm": True,  # Its kernel crashes on what the reference rejects.
    }
    kinds = json.loads(done.stdout)
    assert {name: kinds[name] for name in expected} == expected
    assert kinds["errors_gather_missing"] is not True
