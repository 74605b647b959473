import harness
import pytest
import torch

import devtest

BESIDE_THE_PEER = """
from torch.distributed import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal import common_fsdp
from torch.testing._internal.distributed._tensor import common_dtensor

def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x

def behaviour(peer, build, x):
    torch.manual_seed(0)
    model = build(peer)
    outputs = model(x)
    sum(y.square().sum() for y in outputs).backward()
    state = model.state_dict()
    return {
        "modules": [(name, type(each).__name__) for name, each in model.named_modules()],
        "state": [(k, whole(v), getattr(v, "placements", 0)) for k, v in state.items()],
        "outputs": outputs,
        "gradients": [whole(each.grad) for each in model.parameters()],
        "generator": torch.get_rng_state(),
    }

def check(test, peer, build, x):
    ours, theirs = behaviour(devtest, build, x), behaviour(peer, build, x)
    test.assertCountEqual(ours.pop("modules"), theirs.pop("modules"))
    test.assertEqual(ours, theirs)

class TestWhole(TestCase):
    def test_layers(self):
        for peer, build in [
            (common_dtensor, lambda m: m.MLPModule("cpu", bias=False)),
            (common_dtensor, lambda m: m.MLPStacked("cpu", 3)),
            (common_dtensor, lambda m: m.RMSNormPython(10)),
            (common_fsdp, lambda m: m.MLP(10, with_buffer=True, dim_multiplier=2)),
            (common_fsdp, lambda m: m.MLP(10, bias=False)),
            (common_fsdp, lambda m: m.MLPStack(10, with_seq_parallel=True)),
            (common_fsdp, lambda m: m.DoubleLinear(10)),
            (common_fsdp, lambda m: m.DoubleLinear(10, False)),
        ]:
            check(self, peer, build, torch.randn(3, 10))

    def test_transformer(self):
        flipped = dict(use_attn_mask=False, weight_tying=False, checkpoint_activations=True)
        for options in ({}, flipped, {"num_experts": 2}):
            build = lambda m: m.Transformer(m.ModelArgs(**options))
            check(self, common_dtensor, build, torch.randint(8, (2, 6)))

class TestParallel(devtest.DTensorTestBase):
    @devtest.with_comms
    def test_plans(self):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
        ep, tp = mesh["ep"], mesh["tp"]
        torch.manual_seed(ep.get_local_rank())
        tokens, x = torch.randint(8, (2, 6)), torch.randn(2, 4, 4)
        plans = [(0, tp, 0, 0), (0, tp, 1, 1), (2, None, 0, 0, ep), (2, tp, 0, 1, ep)]
        for experts, *plan in plans:
            def build(m):
                args = m.ModelArgs(1, dropout_p=0, use_attn_mask=False, num_experts=experts)
                return m.Transformer.parallelize(m.Transformer(args), *plan)
            # DTensor cannot shard the CPU's fused attention.
            with self.subTest(experts=experts, plan=plan), sdpa_kernel(SDPBackend.MATH):
                check(self, common_dtensor, build, tokens)
        for flag in (False, True):
            build = lambda m: m.MLPStack(4, with_seq_parallel=flag).parallelize(tp, ep, flag)
            check(self, common_fsdp, build, x)
        # With these plans, torch's experts give wrong gradients or raise.
        for by_position in (False, True):
            args = devtest.ModelArgs(1, dropout_p=0, num_experts=2)
            split = lambda m: m.Transformer.parallelize(m.Transformer(args), tp, by_position, True)
            actual = behaviour(devtest, split, tokens)
            expected = behaviour(devtest, lambda m: m.Transformer(args), tokens)
            self.assertEqual(actual["gradients"], expected["gradients"], atol=1e-3, rtol=1e-4)
"""


@pytest.mark.slow
@harness.on_torch_2_13
def test_the_models_behave_as_torchs_do(tmp_path):
    done = harness.python(tmp_path, harness.write(tmp_path, BESIDE_THE_PEER))
    assert done.returncode == 0, done.stderr
    assert "Ran 3 tests" in done.stderr


@pytest.mark.parametrize("is_causal", [True, False])
def test_only_unmasked_attention_sees_later_tokens(is_causal):
    model = devtest.Transformer(devtest.ModelArgs(use_attn_mask=is_causal)).eval()
    first, second = model(torch.tensor([[1, 2, 3], [1, 2, 4]]))
    assert torch.allclose(first[:2], second[:2], atol=1e-5) == is_causal
    assert model.output.weight is model.tok_embeddings.weight


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(AssertionError, match="n_heads is 3, which does not divide 16"):
        devtest.Transformer(devtest.ModelArgs(n_heads=3))
    with pytest.raises(AssertionError, match="Got 17 tokens, but max_seq_len is 16"):
        devtest.Transformer(devtest.ModelArgs())(torch.zeros(1, 17, dtype=torch.long))
