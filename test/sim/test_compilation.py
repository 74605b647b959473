"""Compiling on sim, in a new process: inductor looks for back ends only once."""

import pytest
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


@pytest.mark.slow
def test_graphs_can_be_captured(tmp_path):
    done = python(tmp_path, write(tmp_path, SUITE), PYTORCH_TESTING_DEVICE_ONLY_FOR="sim")
    assert done.returncode == 0 and "Ran 5 tests" in done.stderr, done.stderr


CUDA_SUITE = """
devtest.enable_sim("cuda")

class T(TestCase):
    def test_inductor_runs_as_aot_eager(self):
        model, x = torch.nn.Linear(2, 2).cuda(), torch.randn(3, 2, device="cuda")
        for options in ({"fullgraph": True}, {"mode": "reduce-overhead"}, {"dynamic": True}):
            y = torch.compile(model, **options)(x)
            self.assertEqual(y, model(x), exact_device=True)
            self.assertEqual(torch.autograd.grad(y.sum(), model.bias)[0], [3, 3])

    def test_attention_under_autocast_and_a_stream(self):
        def attend(x):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.autocast("cuda"), torch.cuda.device(0), torch.cuda.stream(side):
                y = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
            torch.cuda.current_stream().wait_stream(side)
            return y * int(torch.cuda.device_count())

        x = torch.randn(1, 2, 3, 8, device="cuda")
        self.assertEqual(torch.compile(attend)(x), attend(x))

    def test_a_pinned_input_with_an_unfinished_copy(self):
        host = torch.ones(2, pin_memory=True)
        step = torch.compile(lambda x: x.cuda(non_blocking=True) * 2, backend="aot_eager")
        self.assertEqual([step(host), step(host)], [[2, 2], [2, 2]])

    def test_generated_code_is_a_skip(self):
        from torch._inductor.utils import run_and_get_code

        run_and_get_code(torch.compile(torch.sin), torch.ones(2, device="cuda"))
"""


def test_simulated_cuda_compiles_without_inductor(tmp_path):
    done = python(tmp_path, write(tmp_path, CUDA_SUITE), "-v")
    assert done.returncode == 0 and "OK (skipped=1)" in done.stderr, done.stderr
    assert "The code that inductor generates for CUDA needs a real GPU" in done.stderr
