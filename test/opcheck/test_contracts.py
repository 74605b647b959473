"""check_op keeps to a kernel's constraints, and searches as far as they allow."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from opcheck.searching import findings, function, passes, randn, rows

FORWARD = {"derivatives": 0}


def row_sum(x):
    return x.sum(-1)


@pytest.mark.parametrize(
    ("allows", "smallest"),
    [(lambda n: n % 16 == 0, 1040), (lambda n: n.bit_count() == 1, 2048)],
)
@pytest.mark.parametrize("has_valid", [False, True])
def test_an_axis_grows_within_its_constraint(allows, smallest, has_valid):
    def stops_at_a_block(x):
        assert allows(x.shape[-1])
        return x[..., :1024].sum(-1)

    valid = (lambda x: allows(x.shape[-1])) if has_valid else None
    (finding,) = findings(stops_at_a_block, torch_ref=row_sum, valid=valid, **FORWARD)
    assert finding.args[0].shape[-1] == smallest


def test_a_sample_at_the_limit_is_made_smaller_and_the_limit_is_tried():
    def up_to(limit, wrong):
        def kernel(x):
            assert x.shape[-1] <= limit
            return x.sum(-1) + 100 * (x.shape[-1] == wrong)

        return kernel

    assert findings(up_to(16, 7), rows()[:1], torch_ref=row_sum, **FORWARD)
    assert findings(up_to(4096, 4096), rows()[:1], torch_ref=row_sum, **FORWARD)


def test_rows_and_targets_grow_together_under_a_lenient_reference():
    def reference(x, t):
        return -x.log_softmax(-1)[torch.arange(len(t)), t]

    def drops_an_odd_row(x, t):
        assert len(x) == len(t) or pytest.fail("the rows and the targets differ")
        return F.cross_entropy(x, t, reduction="none") * (torch.arange(len(t)) < len(t) // 2 * 2)

    samples = [(randn(4, 10), torch.tensor([3, 1, 9, 0]))]
    assert findings(drops_an_odd_row, samples, torch_ref=reference, **FORWARD)[0].check == "values"


def test_a_table_that_the_batch_shares_is_also_given_for_each_element():
    samples = [(randn(2, 5, 8), randn(1, 5, 8))]
    found = findings(lambda x, cos: x * cos[:1], samples, torch_ref=torch.mul, **FORWARD)
    assert "values: batched" in [each.key for each in found]


def test_offsets_and_their_longest_segment_stay_valid():
    seen = set()

    def reference(x, cu_seqlens, max_seqlen):
        sums = [x[a:b].sum(0) for a, b in itertools.pairwise(cu_seqlens.tolist())]
        return torch.stack(sums) if sums else x[:0]

    def kernel(x, cu_seqlens, max_seqlen):
        lengths = cu_seqlens.diff()
        is_valid = cu_seqlens[0] == 0 and cu_seqlens[-1] == len(x) and (lengths >= 0).all()
        seen.add((bool(is_valid) and max_seqlen == max(lengths, default=0), len(x), len(lengths)))
        return reference(x, cu_seqlens, max_seqlen)

    samples = [(randn(12, 16), torch.tensor([0, 3, 7, 12], dtype=torch.int32), 5)]
    passes(kernel, samples, torch_ref=reference, valid=lambda *args: True, **FORWARD)
    is_valid, tokens, sequences = zip(*seen, strict=True)
    assert all(is_valid) and max(tokens) > 4000 and max(sequences) > 100


def smoothed(x, t, label_smoothing=0.0, reduction="mean"):
    return F.cross_entropy(x, t, label_smoothing=label_smoothing, reduction=reduction)


class IgnoresSmoothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, t, unrelated=None, label_smoothing=0.0):
        return smoothed(x, t)


@pytest.mark.parametrize(
    ("op", "key"),
    [
        (IgnoresSmoothing.apply, "values: label_smoothing"),
        (lambda x, t, reduction="mean": smoothed(x, t), "values: reduction"),
    ],
)
def test_a_defaulted_keyword_that_both_declare_is_varied(op, key):
    samples = [(randn(4, 10), torch.tensor([3, 1, 9, 0]))]
    options = {"torch_ref": smoothed, "valid": lambda x, t: x.numel() > 0, **FORWARD}
    (finding,) = findings(op, samples, **options)
    assert finding.key == key


def test_what_a_backward_overwrites_can_be_declared():
    op = function(lambda x: x * 2, lambda grad, x: grad.contiguous().mul_(2))
    (finding,) = findings(op, torch_ref=lambda x: x * 2, depth=0)
    assert "pass scratch=['grad_output']" in finding.detail
    passes(op, torch_ref=lambda x: x * 2, scratch=["grad_output"], depth=0)


def test_an_undeclared_write_does_not_hide_a_wrong_result():
    found = findings(lambda x: x.detach().mul_(3).clone(), torch_ref=lambda x: x * 2, depth=0)
    assert [each.check for each in found] == ["mutated input", "values"]


def test_a_torch_reference_may_write_to_its_arguments():
    def step(sign):
        return lambda weight, grad: None if weight.add_(grad, alpha=sign) is weight else 0

    samples, options = [(randn(3, 5), randn(3, 5).cos())], {"depth": 0, **FORWARD}
    passes(step(-1), samples, torch_ref=step(-1), **options)
    assert findings(step(1), samples, torch_ref=step(-1), **options)[0].check == "values"


# Reproductions


def test_a_large_input_is_saved_to_a_file():
    def wrong_on_distinct_values(x):
        return x * 2 + (len(x.unique()) > 100)

    samples = [(randn(4, 64),)]
    (finding,) = findings(wrong_on_distinct_values, samples, ref=lambda x: x * 2, depth=0)
    assert "weights_only=True" in finding.reproduction


@pytest.mark.parametrize(
    ("op", "key"),
    [
        (lambda x, y: x + y + (x is y), "values: same tensor"),
        (lambda x, y: x if y.numel() and (y == 0).all() else x + y, "aliased input: values"),
    ],
)
def test_aliases_are_reproduced(op, key):
    samples = [(randn(3, 5), randn(3, 5).cos())]
    assert key in [each.key for each in findings(op, samples, torch_ref=torch.add, **FORWARD)]


def test_a_function_or_a_slice_among_the_arguments_is_written_as_code():
    def apply(x, activation, part):
        return activation(x[part])

    samples = [(randn(4, 5), F.silu, slice(1, None))]
    assert findings(lambda *args: apply(*args) + 1, samples, torch_ref=apply, depth=0)


# Large samples


@pytest.fixture
def large(monkeypatch):
    """A sample that counts as large, though it is small enough for a quick test."""
    for module in ("samples", "large_samples", "memory", "inputs.profile"):
        monkeypatch.setattr(f"devtest.opcheck.{module}.LARGE_CALL", 2**15)
    monkeypatch.setattr("devtest.opcheck.large_samples._PART_ELEMENTS", 2**13)
    return [(randn(200, 256), randn(256))]


def test_the_reference_takes_a_large_sample_in_parts(large):
    seen = {"op": set(), "reference": set()}

    def recording(name):
        return lambda x, w: seen[name].add(len(x)) or x * w

    assert passes(recording("op"), large, torch_ref=recording("reference"), depth=0).checked[
        "values"
    ]
    assert max(seen["op"]) == 200 and max(seen["reference"]) < 100


def test_a_large_sample_whose_rows_are_summed_needs_no_float64(large):
    seen = set()

    def total(x, w):
        seen.add((len(x), x.dtype))
        return (x @ w).square().sum()

    assert passes(total, large, torch_ref=total, depth=0).checked["first derivative"]
    assert (200, torch.float32) in seen and (200, torch.float64) not in seen


@pytest.mark.parametrize("place", ["y", "dx", "dw", "total"])
def test_a_bug_that_only_a_large_sample_shows_is_found(large, place):
    def spoil(name, result, x):
        if name == place and len(x) == 200:
            result.view(-1)[-1] *= 2
        return result

    def backward(grad, x, w):
        return spoil("dx", grad * w, x), spoil("dw", (grad * x).sum(0), x)

    op, reference = function(lambda x, w: spoil("y", x * w, x), backward), torch.mul
    if place == "total":
        op, reference = (
            lambda x, w: spoil("total", (x @ w).square().sum(), x),
            lambda x, w: (x @ w).square().sum(),
        )
    assert findings(op, large, torch_ref=reference, depth=0)[0].args[0].shape == (200, 256)


# Sizes that belong together


@pytest.mark.parametrize("options", [{"scratch": ["out"]}, {}])
def test_a_buffer_that_the_reference_ignores_follows_the_input(options):
    def sine(x, out):
        out.copy_(x.sin())
        return out.clone() if options else None

    samples = [(randn(5, 8), randn(5, 8).cos())]
    passes(sine, samples, torch_ref=lambda x, out: x.sin(), **options, **FORWARD)


def test_keys_grow_past_the_queries_and_together_with_them():
    seen = set()

    def reference(q, k):
        assert len(q) <= len(k)
        return q * k[len(k) - len(q) :]

    samples = [(randn(6, 4), randn(6, 4).cos())]
    passes(
        lambda q, k: seen.add((len(q), len(k))) or reference(q, k),
        samples,
        torch_ref=reference,
        valid=lambda q, k: len(q) <= len(k),
        **FORWARD,
    )
    assert any(0 < q < k for q, k in seen) and any(q > 1000 for q, _ in seen)


def test_a_result_that_is_not_written_back_is_found():
    def scale(x):
        return x.contiguous().mul_(2)

    (finding,) = findings(scale, torch_ref=lambda x: x.mul_(2), mutates=["x"], **FORWARD)
    assert finding.key == "values: layouts"


def test_a_string_keyword_is_varied_or_named():
    def gelu(x, approximate="none", mode="fast"):
        return F.gelu(x, approximate=approximate)

    assert "other values of mode" in passes(gelu, torch_ref=gelu, depth=0).not_checked
    (finding,) = findings(lambda x, approximate="none": F.gelu(x), torch_ref=gelu, **FORWARD)
    assert finding.key == "values: approximate"
