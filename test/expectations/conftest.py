import shlex
import sys

import pytest
from harness import Events, load

import devtest

SUITE = """
from devtest import OpInfo, SampleInput, assert_close, dtypes, onlyCUDA, ops

def three(op, device, dtype, requires_grad):
    return [SampleInput(torch.tensor(float(n))) for n in range(3)]

OPS = [OpInfo(name, dtypes=[torch.float32], sample_inputs_func=three) for name in ("neg", "abs")]

class T(TestCase):
    def test_fine(self, device): pass

    @dtypes(torch.float16, torch.int64)
    def test_raises(self, device, dtype): raise NotImplementedError(f"no kernel for {dtype}")

    @dtypes(torch.float32, torch.int64)
    def test_off(self, device, dtype):
        x = torch.tensor(1000, dtype=dtype)
        self.assertEqual(x + 1, x, atol=0, rtol=0)
        assert_close(x + 1, x)

    def test_parts(self, device):
        for error in (KeyError, OSError):
            with self.subTest(error=error): raise error

    @ops(OPS)
    def test_op(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            self.assertEqual(op(sample.input), sample.input)

    @onlyCUDA
    def test_gpu(self, device): pass

    @dtypes
    def test_misused(self, device, dtype): pass

@onlyCUDA
class G(TestCase):
    def test(self, device): pass

devtest.instantiate_device_type_tests(T, globals())
devtest.instantiate_device_type_tests(G, globals())
"""


@pytest.fixture
def expect(tmp_path, monkeypatch, capsys):
    """Run a suite in this process under some expectations. Return its events, status and text."""
    paths = (tmp_path / f"expected{number}.toml" for number in range(100))

    def run(text, arguments="", source=SUITE):
        path = next(paths)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        module = load(source, __file__="test_it.py")
        monkeypatch.setitem(sys.modules, "__main__", module)
        flags = ["--expectations", str(path), "--events", str(tmp_path / "events")]
        with pytest.raises(SystemExit) as stop:
            devtest.run_tests(["test_it.py", *shlex.split(arguments), *flags])
        printed = capsys.readouterr().err.replace(str(path), "FILE")
        events = Events(tmp_path / "events") if stop.value.code != 2 else Events.__new__(Events)
        events.status, events.printed, events.file = stop.value.code, printed, path
        return events

    return run
