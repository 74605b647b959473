"""``check_op`` finds the bug in a ``torch.library`` operator that passes its ordinary tests.

The operator is RMS normalisation. Its first version squares in the input's own dtype, so in
float16 an activation above 256 overflows and its whole row comes out as zeros.
"""

import numpy as np
import torch

from devtest import OpCheckError, TestCase, check_op, make_tensor, run_tests

EPS = 1e-6


@torch.library.custom_op("example::rms_norm_draft", mutates_args=())
def rms_norm_draft(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    mean_square = x.square().float().mean(-1, keepdim=True)
    return (x * torch.rsqrt(mean_square + EPS) * weight).to(x.dtype).contiguous()


@torch.library.custom_op("example::rms_norm", mutates_args=())
def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    mean_square = x.float().square().mean(-1, keepdim=True)
    return (x * torch.rsqrt(mean_square + EPS) * weight).to(x.dtype).contiguous()


@rms_norm_draft.register_fake
@rms_norm.register_fake
def fake(x, weight):
    return x.new_empty(x.shape)


def reference(x, weight):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + EPS) * weight


def samples(device, dtype):
    for shape in [(4, 16), (2, 3, 8)]:
        yield make_tensor(shape, device, dtype), make_tensor(shape[-1:], device, dtype)


class TestRmsNorm(TestCase):
    def test_the_draft_passes_on_its_samples(self):
        check_op(rms_norm_draft, samples, ref=reference, depth=0)

    def test_check_op_finds_the_overflow(self):
        with self.assertRaises(OpCheckError) as caught:
            check_op(rms_norm_draft, samples, ref=reference)
        report = caught.exception.report
        print(report, end="\n\n")
        self.assertIn(torch.float16, [finding.args[0].dtype for finding in report.findings])

    def test_the_fixed_operator_passes(self):
        print(check_op(rms_norm, samples, ref=reference), end="\n\n")


if __name__ == "__main__":
    run_tests()
