"""Compiling on sim, in a new process: inductor looks for back ends only once."""

from harness import python, write

SUITE = """
from torch._dynamo.convert_frame import input_codes
from torch._subclasses import FakeTensorMode

class T(TestCase):
    def setUp(self):
        self.model, self.x = torch.nn.Linear(2, 2).to("sim"), torch.randn(3, 2, device="sim")

    def test_aot_eager(self):
        y = torch.compile(self.model, backend="aot_eager", fullgraph=True)(self.x)
        self.assertEqual(y, self.model(self.x), exact_device=True)
        self.assertEqual(torch.autograd.grad(y.sum(), self.model.bias)[0], [3, 3])

    def test_kernels_are_not_compiled_after_a_graph_break(self):
        eager = torch.compiler.disable(lambda x: x.t().exp().sum().backward(), recursive=False)
        torch.compile(lambda x: eager(x.sin()), backend="eager")(self.x.requires_grad_())
        files = {code().co_filename for code in input_codes.seen if code()}
        self.assertIn(__file__, files)
        self.assertEqual([file for file in files if "devices" in file], [])

    def test_export(self):
        exported = torch.export.export(self.model, (self.x,))
        self.assertEqual(exported.module()(self.x), self.model(self.x), exact_device=True)

    def test_fake_tensors(self):
        with FakeTensorMode() as mode:
            self.assertEqual(mode.from_tensor(self.x).sum(0).device, self.x.device)

    def test_inductor_is_refused(self):
        with self.assertRaisesRegex(Exception, "inductor cannot generate code for sim"):
            torch.compile(torch.sin)(self.x)
"""


def test_graphs_can_be_captured(tmp_path):
    done = python(tmp_path, write(tmp_path, SUITE), PYTORCH_TESTING_DEVICE_ONLY_FOR="sim")
    assert done.returncode == 0 and "Ran 5 tests" in done.stderr, done.stderr
