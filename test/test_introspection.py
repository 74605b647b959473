"""Annotations are never evaluated, so they may use names that only type checkers import."""

import sys

import harness
import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs lazy annotations")


def test_a_wrapped_template():
    outcomes = harness.run("""
        class T(TestCase):
            @devtest.dtypes(torch.float32)
            @torch.no_grad()
            def test(self, device: Missing, dtype: missing.DType) -> Missing[int]:
                self.assertEqual((device, dtype), ("cpu", torch.float32))

        devtest.instantiate_device_type_tests(T, globals(), only_for="cpu")
    """)
    assert outcomes.kinds == {"TCPU.test_cpu_float32": "pass"}, outcomes.texts
