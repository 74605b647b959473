"""Inputs that only the reference's code, ``valid`` or the structure of a sample can suggest."""

import math

import pytest
import torch
import torch.nn.functional as F
from opcheck.searching import findings, function, passes, randn

FORWARD = {"derivatives": 0}
ACTIVATIONS = {"relu": F.relu, "tanh": torch.tanh}
ORDERS = (3, 1.5, -math.inf)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVTEST_CACHE_DIR", str(tmp_path))


def by_comparison(x, kind="relu"):
    return x.tanh() if kind == "tanh" else x.relu()


def by_table(x, kind="relu"):
    return ACTIVATIONS[kind](x)


def by_match(x, kind="relu"):
    match kind:
        case "tanh" | "other":
            return x.tanh()
    return x.relu()


def by_helper(x, kind="relu"):
    return by_table(x, kind)


@pytest.mark.parametrize("reference", [by_comparison, by_table, by_match, by_helper])
def test_a_string_that_the_reference_names_is_tried(reference):
    found = findings(lambda x, kind="relu": x.relu(), torch_ref=reference, **FORWARD)
    assert [each.key for each in found] == ["values: kind"]


def test_a_string_that_only_the_kernel_names_is_not():
    passes(by_match, torch_ref=by_comparison, **FORWARD)


def test_a_number_that_valid_names_is_tried():
    def norm(x, power):
        return torch.linalg.vector_norm(x, power, -1)

    options = {"torch_ref": norm, "valid": lambda x, power: power in ORDERS and x.numel() > 0}
    samples = [(randn(4, 16), 3.0)]
    found = findings(lambda x, power: norm(x, abs(power)), samples, **options, **FORWARD)
    assert found[0].args[1] == -math.inf


def test_an_optional_number_is_given():
    def capped(x, softcap: float | None = None):
        return x * 1 if softcap is None else (x / softcap).tanh() * softcap

    found = findings(lambda x, softcap=None: x * 1, torch_ref=capped, **FORWARD)
    assert [each.key for each in found] == ["values: softcap"]


def test_rows_with_a_constraint_are_copied_whole():
    def area(boxes):
        assert boxes.shape[1] == 4 and (boxes[:, 2:] > boxes[:, :2]).all()
        return (boxes[:, 2:] - boxes[:, :2]).prod(1)

    def op(boxes):
        return area(boxes) * (torch.arange(len(boxes)) < 512)

    corners = randn(6, 2)
    samples = [(torch.cat([corners, corners + corners.abs() + 1], 1),)]
    assert findings(op, samples, torch_ref=area, **FORWARD)[0].args[0].shape == (513, 4)


def test_a_batch_as_large_as_the_number_of_classes_grows_alone():
    def op(x, target):
        return F.cross_entropy(x, target, reduction="none") * (torch.arange(len(x)) < 300)

    samples = [(randn(8, 8), torch.tensor([1, 7, 0, 3, 3, 5, 2, 6]))]
    options = {"torch_ref": lambda x, target: F.cross_entropy(x, target, reduction="none")}
    assert findings(op, samples, **options, **FORWARD)[0].args[0].shape[0] == 301


def first_by_block(x, takes_later):
    blocks = F.pad(x, (0, -x.shape[1] % 256), value=-math.inf).unflatten(1, (-1, 256))
    peaks, places = blocks.max(2)
    block = peaks.shape[1] - 1 - peaks.flip(1).argmax(1) if takes_later else peaks.argmax(1)
    return block * 256 + places.gather(1, block[:, None])[:, 0]


def test_a_tie_may_go_either_way_but_not_by_the_length():
    options = {"torch_ref": lambda x: x.argmax(1), "samples": [(randn(4, 16),)], **FORWARD}
    options["valid"] = lambda x: x.numel() and x.isfinite().all()
    passes(lambda x: first_by_block(x, False), **options)
    passes(lambda x: x.shape[1] - 1 - x.flip(1).argmax(1), **options)
    assert findings(lambda x: first_by_block(x, True), **options)[0].check == "tie order"


def test_a_gradient_at_a_tie_must_be_a_subgradient():
    def maximum(x):
        return x.amax(-1)

    def to_all(grad, x):
        return grad[..., None] * (x == x.amax(-1, True))

    passes(lambda x: x.max(-1).values, torch_ref=maximum, derivatives=1)
    found = findings(function(maximum, to_all), torch_ref=maximum, derivatives=1)
    assert found[0].check == "first derivative"


def test_a_maximum_that_starts_from_a_finite_value_is_found():
    options = {"torch_ref": lambda x: x.amax(-1)}
    options["valid"] = lambda x: x.numel() and x.isfinite().all()
    assert "below -1e12" in findings(lambda x: x.amax(-1).clamp(min=-1e9), **options)[0].cause


def test_a_mask_that_the_reference_sets_is_required():
    def masked(x, fill=-math.inf, limit=math.inf):
        columns = torch.arange(x.shape[-1])
        return x.masked_fill((columns % 2 == 1) & (columns < limit), fill)

    options = {"torch_ref": lambda x: masked(x), "valid": lambda x: x.abs().lt(100).all()}
    passes(lambda x: masked(x, fill=-1e9), **options, **FORWARD)
    assert findings(lambda x: masked(x, limit=64), **options, **FORWARD)[0].key == "values: sizes"


def test_packed_bits_get_their_sign_bit():
    def top_bit(x, words):
        return x * (words >> 31 & 1)

    samples = [(randn(8), torch.arange(8, dtype=torch.int32) * 2**27 + 5)]
    found = findings(
        lambda x, words: x * (words > 2**31 - 1), samples, torch_ref=top_bit, **FORWARD
    )
    assert "bits inverted" in found[0].cause


def test_offsets_end_early_only_if_valid_reads_them():
    def total(x, offsets):
        return x[: offsets[-1]].sum(0)

    def valid(x, offsets):
        return x.isfinite().all() and len(offsets) > 1 and offsets[-1] <= len(x)

    options = {"samples": [(randn(12, 4), torch.tensor([0, 5, 12]))], "torch_ref": total, **FORWARD}
    passes(lambda x, offsets: x.sum(0), **options)
    assert "ending before" in findings(lambda x, offsets: x.sum(0), valid=valid, **options)[0].cause


def test_positions_in_16_bits_are_found_though_other_outputs_are_larger():
    def biased(x, dtype=torch.float32):
        positions = torch.arange(x.shape[-1]).to(dtype).float()
        return (x.float() + positions - positions[-1:]).to(x.dtype)

    options = {"samples": [(randn(4, 16).bfloat16(),)], "torch_ref": lambda x: biased(x), **FORWARD}
    passes(lambda x: biased(x), **options)
    assert findings(lambda x: biased(x, x.dtype), **options)[0].check == "accumulated error"


def test_a_gradient_that_is_summed_in_16_bits_is_found():
    def backward(grad, x, bias):
        total = torch.zeros_like(bias)
        for rows in grad.split(16):
            total += rows.sum(0)
        return grad, total

    def add(x, bias):
        assert x.shape[1:] == bias.shape
        return x + bias

    samples = [(randn(4, 16).bfloat16(), randn(16).bfloat16())]
    found = findings(function(add, backward), samples, torch_ref=add, derivatives=1)
    assert (found[0].check, found[0].detail[:20]) == ("accumulated error", "The gradient of arg1")


def test_lengths_grow_with_their_padded_dim():
    def masked_sum(x, lengths):
        assert lengths.shape == x.shape[:1]
        return x.where(torch.arange(x.shape[1]) < lengths[:, None], 0).sum(1)

    def op(x, lengths):
        assert (lengths <= x.shape[1]).all()
        return masked_sum(x, lengths.clamp(max=256))

    samples = [(randn(3, 16), torch.tensor([5, 12, 9]))]
    (finding,) = findings(op, samples, torch_ref=masked_sum, **FORWARD)
    assert finding.args[1].tolist() == [257]


def test_a_gradient_that_is_none_only_beside_a_frozen_input_is_found():
    class Add(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return x + y

        @staticmethod
        def backward(ctx, grad):
            return (grad, grad) if ctx.needs_input_grad[0] else (None, None)

    (finding,) = findings(Add, [(randn(4, 8), randn(4, 8))], torch_ref=torch.add, depth=0)
    assert finding.key == "first derivative: one input requires grad"


def test_a_filter_may_keep_any_of_several_tied_elements():
    def keep_one(x, index):
        return x.where(torch.arange(x.shape[-1]) == index[..., None], -math.inf)

    options = {"valid": lambda x: x.numel() and x.abs().lt(100).all(), **FORWARD}
    options["torch_ref"] = lambda x: keep_one(x, x.argmax(-1))
    passes(lambda x: keep_one(x, x.shape[-1] - 1 - x.flip(-1).argmax(-1)), **options)


def test_an_optional_tensor_is_not_given_a_number():
    def reference(x, mask=None):
        return x * 1 if mask is None else x * (mask == 0)

    report = passes(lambda x, mask=None: x * 1, torch_ref=reference, **FORWARD)
    assert "other values of mask" in report.not_checked
