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


def test_decorators_operators_and_messages(tmp_path):
    (tmp_path / "cases.json").write_text('[{"name": "a", "inputs": {"x": [1]}}]')
    source = """
        def double(x: Missing) -> Missing:
            return 2 * x

        def message(text: Missing):
            return "from the callable"

        class T(TestCase):
            @devtest.coalescedonoff
            def test_coalesced(self, coalesced: Missing): pass

            @devtest.tf32_on_and_off()
            def test_tf32(self) -> Missing: pass

            def test_check_op(self):
                devtest.check_op(double, [(torch.ones(2),)], dtypes=[torch.float32])

            def test_message(self):
                with self.assertRaisesRegex(AssertionError, "from the callable"):
                    devtest.assert_close(1, 2, msg=message)

        @devtest.instantiate_parametrized_tests
        class Cases(TestCase):
            @devtest.cases(FILE)
            def test(self, **keywords: Missing): pass
    """
    outcomes = harness.run(source, FILE=tmp_path / "cases.json")
    assert list(outcomes.kinds.values()) == ["pass"] * 5, outcomes.texts
