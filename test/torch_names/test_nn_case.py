import pytest
import torch
from torch import nn
from torch.nn import functional as F

import devtest


@pytest.fixture
def case():
    class Case(devtest.NNTestCase):
        def _forward(self, module, input):
            return module(*input)

        def _backward(self, module, input, output, grad_output, create_graph=False):
            output.backward(grad_output, retain_graph=True)
            return tuple(x.grad for x in input)

        def _get_parameters(self, module):
            return list(module.parameters()), [p.grad for p in module.parameters()]

        def _zero_grad_parameters(self, module):
            module.zero_grad()

    torch.manual_seed(0)
    return Case()


def variable(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_a_right_jacobian_passes_and_leaves_the_values_unchanged(case):
    module, inputs = nn.Bilinear(2, 3, 2).double(), (variable(2, 2), variable(3, 2).T.detach())
    module.unused = nn.Parameter(variable())
    tensors = [*inputs, *module.parameters()]
    before = [x.requires_grad_().clone() for x in tensors]
    case.check_jacobian(module, inputs)
    case.check_jacobian(nn.Embedding(3, 2, sparse=True).double(), (torch.tensor([0, 2]),), False)
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize(
    "spoil", [lambda g: g + 1e-4, lambda g: g.flip(0), lambda g: g * torch.nan]
)
@pytest.mark.parametrize("name", ["input 0", "parameter 1"])
def test_a_wrong_jacobian_names_the_tensor(case, name, spoil):
    module, x = nn.Linear(3, 2).double(), variable(3)
    (x if name == "input 0" else module.bias).register_hook(spoil)
    with pytest.raises(AssertionError, match=f"finite differences for {name}"):
        case.check_jacobian(module, (x,))


def test_an_input_without_a_gradient_fails(case):
    with pytest.raises(AssertionError, match="returned 0 gradients for 1 inputs"):
        case.check_jacobian(nn.Linear(3, 2).double(), (variable(3).detach(),))


def test_the_hooks_are_needed_only_for_the_jacobian():
    with pytest.raises(NotImplementedError, match="must override _get_parameters"):
        devtest.NNTestCase().check_jacobian(nn.ReLU(), variable(2))


def test_an_empty_input_must_give_zero_gradients(case):
    devtest._test_module_empty_input(case, nn.Linear(2, 2), torch.ones(0, 2))
    devtest._test_module_empty_input(case, nn.Linear(2, 3), torch.ones(0, 2), False, True)
    with pytest.raises(AssertionError):
        devtest._test_module_empty_input(case, nn.Linear(2, 3), torch.ones(0, 2))
    wrong = nn.Linear(2, 2)
    wrong.bias.register_hook(lambda gradient: gradient + 1)
    with pytest.raises(AssertionError, match="The gradient of bias"):
        devtest._test_module_empty_input(case, wrong, torch.ones(0, 2))


@pytest.mark.parametrize("part", ["output", "gradient"])
def test_bfloat16_must_stay_near_float32(case, part):
    class Wrong(nn.Module):
        def forward(self, x):
            error = x.detach() if part == "output" else x - x.detach()
            return x + error * (x.dtype is torch.bfloat16)

    devtest._test_bfloat16_ops(case, nn.Tanh(), "cpu", (4, 5), scale_factor=2)
    with pytest.raises(AssertionError, match=part):
        devtest._test_bfloat16_ops(case, Wrong(), "cpu", (4, 5))


def test_the_single_batch_reference_draws_what_the_module_will(case):
    x, dropout = torch.ones(40), nn.Dropout()
    assert torch.equal(devtest.single_batch_reference_fn(x, (), dropout), dropout(x))
    assert devtest.single_batch_reference_fn([x, x], (), nn.Bilinear(40, 40, 3)).shape == (3,)


def loss_cases():
    x, y, z, image = variable(3, 4), variable(3, 4), variable(3, 4), variable(2, 4, 3)
    weight, signs = variable(4).detach().abs(), y.detach().sign()
    classes, pixels = torch.tensor([1, 3, 0]), torch.tensor([[1, 3, 0], [2, 2, 1]])
    labels = torch.tensor([[3, 0, -1, 1], [-1, 0, 0, 0], [2, 2, 1, 0]])
    frames, words = variable(6, 3, 4).log_softmax(2), torch.tensor([[1, 1, 2], [3, 2, 0], [0] * 3])
    smoothed = {"weight": weight, "label_smoothing": 0.2}
    return [
        ("KLDivLoss", F.kl_div, (x, y.softmax(1)), {}),
        ("KLDivLoss", F.kl_div, (x, y), {"log_target": True}),
        ("NLLLoss", F.nll_loss, (x, classes), {"weight": weight, "ignore_index": 3}),
        ("NLLLossNd", F.nll_loss, (image, pixels), {}),
        ("CrossEntropyLoss", F.cross_entropy, (image, pixels), {**smoothed, "ignore_index": 2}),
        ("CrossEntropyLoss", F.cross_entropy, (x, y.softmax(1)), smoothed),
        ("SmoothL1Loss", F.smooth_l1_loss, (x, y), {"beta": 0.7}),
        ("SmoothL1Loss", F.smooth_l1_loss, (x, y), {"beta": 0}),
        ("HuberLoss", F.huber_loss, (x, y), {"delta": 0.7}),
        ("MultiLabelMarginLoss", F.multilabel_margin_loss, (x, labels), {}),
        ("MultiLabelMarginLoss", F.multilabel_margin_loss, (x[0], labels[0]), {}),
        ("MultiMarginLoss", F.multi_margin_loss, (x, classes), {"p": 2, "weight": weight}),
        ("MultiMarginLoss", F.multi_margin_loss, (x[0], classes[0]), {"margin": 0.5}),
        ("HingeEmbeddingLoss", F.hinge_embedding_loss, (x, signs), {"margin": 0.5}),
        ("SoftMarginLoss", F.soft_margin_loss, (x, signs), {}),
        ("CosineEmbeddingLoss", F.cosine_embedding_loss, (x, z, signs[:, 0]), {"margin": -0.2}),
        ("TripletMarginLoss", F.triplet_margin_loss, (x, y, z), {"swap": True, "p": 3}),
        ("MarginRankingLoss", F.margin_ranking_loss, (x, z, signs), {"margin": 0.5}),
        ("CTCLoss", F.ctc_loss, (frames, words, [6, 4, 2], [3, 2, 0]), {}),
        ("CTCLoss", F.ctc_loss, (frames, classes, (6, 4, 2), (1, 1, 1)), {"blank": 2}),
    ]


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_references_agree_with_the_losses(case, reduction):
    for name, loss, args, kwargs in loss_cases():
        reference = devtest.loss_reference_fns[name]
        expected = loss(*args, **kwargs, reduction=reduction)
        case.assertEqual(reference(*args, **kwargs, reduction=reduction), expected, name)


def test_the_ctc_reference_is_differentiable(case):
    x, rest = variable(5, 2, 3), (torch.tensor([1, 1, 2]), [5, 3], [2, 1])
    losses = (loss(x.log_softmax(2), *rest) for loss in (devtest.ctcloss_reference, F.ctc_loss))
    case.assertEqual(*(torch.autograd.grad(loss, x) for loss in losses))
