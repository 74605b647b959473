"""A port of a model to bfloat16, with a fused kernel: first a correct one, then one with a bug.

``diff_models`` clears the first, and names the module that is wrong in the second.
"""

import copy
import tempfile
from pathlib import Path

import torch
from torch import nn

from devtest import TestCase, assert_models_close, diff_models, diff_runs, record, run_tests


class RMSNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


class FusedRMSNorm(nn.Module):
    def forward(self, x):
        return nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)


class FaultyRMSNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x[..., :-8].square().mean(-1, keepdim=True) + 1e-6)  # Lacks a tail.


class TestPort(TestCase):
    def setUp(self):
        blocks = (nn.Sequential(nn.Linear(40, 40), RMSNorm(), nn.GELU()) for _ in range(4))
        self.reference, self.x = nn.Sequential(*blocks), torch.randn(32, 40)

    def port(self, norm):
        model = copy.deepcopy(self.reference).bfloat16()
        model[2][1] = norm
        return model

    def test_the_port_is_right(self):
        assert_models_close(self.reference, self.port(FusedRMSNorm()), self.x)

    def test_the_bug_is_named(self):
        diff = diff_models(self.reference, self.port(FaultyRMSNorm()), self.x)
        self.assertEqual(diff.guilty, ["2.1"], msg=str(diff))

    def test_recordings_show_it_too(self):
        """This is the way for models that cannot share a process. `devtest diff A B` does it."""
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        with record(self.reference, folder / "a"):
            self.reference(self.x)
        with record(port := self.port(FaultyRMSNorm()), folder / "b"):
            port(self.x.bfloat16())
        self.assertEqual(diff_runs(folder / "a", folder / "b").first_divergence, "2.1:output")


if __name__ == "__main__":
    run_tests()
