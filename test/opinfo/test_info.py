import copy
import dataclasses
import json
import operator
import types

import pytest
import torch
from harness import on_torch_2_13, python, run

import devtest
from devtest import BinaryUfuncInfo, OpInfo, ReductionOpInfo, SampleInput, UnaryUfuncInfo

FLOATS = devtest.floating_types()
CLASSES = [OpInfo, UnaryUfuncInfo, BinaryUfuncInfo, ReductionOpInfo]

PEER = """
import itertools, json, torch, devtest
from torch.testing._internal import common_dtype
from torch.testing._internal.opinfo import core

OWN = ("_func", "_kwargs", "gradcheck_wrapper", "skips", "decorators", "aliases")
sets = dict(zip(
    ("dtypesIfCUDA", "dtypesIfROCM", "dtypesIfMPS", "backward_dtypes", "backward_dtypesIfCUDA"),
    (common_dtype.custom_types(torch.float64, d) for d in common_dtype.all_types_and_complex()),
))
flags = {"supports_autograd": False, "supports_forward_ad": True}
options = [dict(c) for n in (0, 1, 2) for c in itertools.combinations((sets | flags).items(), n)]
differences = set()
for name in ("OpInfo", "UnaryUfuncInfo", "BinaryUfuncInfo", "ReductionOpInfo"):
    for option in options:
        theirs, ours = (
            getattr(module, name)("add", dtypes=common_dtype.all_types(), **option)
            for module in (core, devtest)
        )
        for key, value in vars(theirs).items():
            if not key.startswith(("_", "dynamic_dtypes")):
                value = set(value) if key.startswith("backward_dtypes") else value
                if getattr(ours, key) != value and not key.endswith(OWN):
                    differences.add(key)
        for method in ("supported_dtypes", "supported_backward_dtypes"):
            for device in ("cpu", "cuda:0", "mps", "xpu", "hpu", "meta", "privateuse1"):
                if getattr(ours, method)(device) != getattr(theirs, method)(device):
                    differences.add(method)
print(json.dumps(sorted(differences)))
"""


def three_samples(op, device, dtype, requires_grad, **kwargs):
    for size in (1, 2, 3):
        x = devtest.make_tensor((size,), device, dtype, requires_grad=requires_grad)
        yield SampleInput(x.add_(1), **kwargs)


def neg(**keywords):
    return OpInfo("neg", **{"dtypes": FLOATS, "sample_inputs_func": three_samples, **keywords})


@pytest.mark.slow
@on_torch_2_13
def test_attributes_and_defaults_are_torchs(tmp_path):
    child = python(tmp_path, "-c", PEER)
    assert child.returncode == 0, child.stderr
    assert json.loads(child.stdout) == []


def test_names_and_variants():
    op = OpInfo("mul", variant_test_name="by.two", dtypes=FLOATS, aliases=["multiply"])
    assert (op.full_name, op.formatted_name) == ("mul.by.two", "mul_by_two")
    assert (op.get_op(), op.get_method()) == (torch.mul, torch.Tensor.mul)
    assert op.get_inplace() == torch.Tensor.mul_
    assert (op.get_operator(), op.get_inplace_operator()) == (operator.mul, operator.imul)
    assert op(torch.tensor(2), 3) == op.aliases[0](torch.tensor(2), 3) == 6
    assert OpInfo("special.entr", dtypes=FLOATS).get_method() is None
    assert OpInfo("T", op=torch.t, dtypes=FLOATS).get_method() is None


def test_older_keywords():
    op = UnaryUfuncInfo(
        "asinh", dtypesIfCPU=[torch.half], promotes_integers_to_float=True, test_inplace_grad=False
    )
    assert op.dtypesIfCPU == op.supported_dtypes("cpu") == {torch.half}
    assert op.dtypesIfCUDA == set(FLOATS)
    assert op.promotes_int_to_float and op.promotes_integers_to_float
    assert op.supports_inplace_autograd is False


def test_dtypes_for_any_device_from_any_iterable():
    op = neg(dtypes=iter(FLOATS), dtypesIfNPU={torch.int8}, dtypesIfPRIVATEUSE1=[])
    op.dtypesIfMeta = [torch.bool]
    assert op.supported_dtypes("npu:0") == op.dtypesIf["npu"] == {torch.int8}
    assert op.supported_dtypes("privateuse1") == set()
    assert op.supports_dtype(torch.bool, torch.device("meta"))
    assert op.dtypesIfCPU == op.supported_backward_dtypes("cpu") == set(FLOATS)


@pytest.mark.parametrize(
    ("cls", "keywords", "message"),
    [
        (OpInfo, {"suports_out": False}, "Did you mean 'supports_out'"),
        (BinaryUfuncInfo, {"identity": 0}, "not a keyword of BinaryUfuncInfo"),
        (OpInfo, {"dtypesIfCDUA": FLOATS}, "Did you mean 'cuda'"),
        (OpInfo, {"dtypes": None}, "`dtypes` of the operator 'add' takes an iterable"),
        (OpInfo, {"dtypesIfCUDA": devtest.all_types}, "`dtypesIfCUDA` of the operator 'add'"),
        (OpInfo, {"dtypes": ["float32"]}, "not a dtype"),
        (OpInfo, {"aliases": ["multipyl"]}, "Did you mean 'multiply'"),
        (OpInfo, {"supports_autograd": False, "supports_gradgrad": True}, "needs supports_auto"),
        (ReductionOpInfo, {"nan_policy": "drop"}, "'propagate' or 'omit'"),
        (ReductionOpInfo, {"result_dtype": torch.bool, "complex_to_real": True}, "Keep one"),
        (
            BinaryUfuncInfo,
            {"supports_two_python_scalars": True, "supports_rhs_python_scalar": False},
            "not on the right",
        ),
    ],
)
def test_bad_declarations(cls, keywords, message):
    with pytest.raises(devtest.UsageError, match=message):
        cls("add", **{"dtypes": FLOATS, **keywords})


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, dataclasses.replace])
def test_copies_are_alike_and_independent(cls, duplicate):
    op = cls("mul", dtypes=FLOATS, aliases=["multiply"], decorators=[abs], skips=[min])
    other = duplicate(op)
    assert (type(other), other.decorators, other.aliases[0].name) == (cls, (abs, min), "multiply")
    assert len(list(other.error_inputs("cpu"))) == len(list(op.error_inputs("cpu")))
    other.dtypes, other.dtypesIfCUDA = {torch.int8}, [torch.bool]
    assert (other.dtypesIfCPU, other.supported_dtypes("cuda")) == ({torch.int8}, {torch.bool})
    assert op.dtypesIfCPU == op.dtypesIfCUDA == set(FLOATS)


def test_replace_works_out_defaults_anew():
    op = dataclasses.replace(neg(), supports_autograd=False, dtypes=[torch.int8])
    assert not (op.supports_gradgrad or op.check_batched_gradgrad)
    assert op.supported_dtypes("cpu") == {torch.int8}
    assert not dataclasses.replace(neg(supports_gradgrad=False), name="b").supports_gradgrad


def test_subclasses():
    @dataclasses.dataclass
    class WithField(OpInfo):
        extra: int = 0

    class WithInit(UnaryUfuncInfo):
        def __init__(self, name, *, extra, **kwargs):
            self.extra = extra
            super().__init__(name, **kwargs)

    for cls in (WithField, WithInit):
        op = cls("neg", extra=2, dtypes=FLOATS, dtypesIfCUDA=[torch.half])
        assert (op.extra, op.op, op.dtypesIfCUDA) == (2, torch.neg, {torch.half})


def test_get_decorators_asks_each_rule():
    rule = types.SimpleNamespace(decorators=[min, max], is_active=lambda *test: test[1] == "test_a")
    op = neg(skips=[rule], decorators=[abs])
    assert op.get_decorators("T", "test_a", "cpu", torch.int8, {}) == [abs, min, max]
    assert op.get_decorators("T", "test_b", "cpu", torch.int8, {}) == [abs]


def test_samples_are_seeded_unless_asked_not_to_be():
    def values(**keywords):
        return [s.input.tolist() for s in neg().sample_inputs("cpu", torch.float32, **keywords)]

    assert values(requires_grad=True) == values()
    assert values(set_seed=False) != values(set_seed=False)
    assert next(neg().reference_inputs("cpu", torch.float32, kind=1)).kwargs == {"kind": 1}


@pytest.mark.parametrize("method", ["sample_inputs", "reference_inputs", "conjugate_sample_inputs"])
def test_one_sample_replays_alone(method, monkeypatch):
    draw = getattr(UnaryUfuncInfo("neg"), method)
    wanted = list(draw("cpu", torch.cfloat))[2]
    monkeypatch.setenv("PYTORCH_OPINFO_SAMPLE_INPUT_INDEX", "2")
    (sample,) = draw("cpu", torch.cfloat)
    assert torch.equal(sample.input, wanted.input)


def test_conjugates():
    samples = list(neg().conjugate_sample_inputs("cpu", torch.cfloat, True))
    assert [s.input.is_conj() and s.input.requires_grad for s in samples] == [True] * 3
    both = neg().sample_inputs("cpu", torch.cfloat, include_conjugated_inputs=True)
    assert [s.input.is_conj() for s in both] == [False] * 3 + [True] * 3


def test_missing_sample_functions():
    op = OpInfo("neg", dtypes=FLOATS)
    assert list(op.error_inputs("cpu")) == []
    with pytest.raises(devtest.UsageError, match="has no sample_inputs_func"):
        op.sample_inputs("cpu", torch.float32)


def test_sparse_samples():
    op = neg(sample_inputs_sparse_csr_func=three_samples)
    assert op.supports_sparse_layout(torch.sparse_csr) and not op.supports_sparse
    assert len(list(op.sample_inputs_sparse_csr("cpu", torch.float32))) == 3
    assert list(op.error_inputs_sparse("cpu", torch.sparse_coo)) == []
    with pytest.raises(devtest.UsageError, match="not a sparse layout"):
        op.supports_sparse_layout(torch.strided)


def test_subtests_report_every_failing_sample():
    source = """
        class T(TestCase):
            def test(self):
                for x, subtest, rules in op.sample_inputs("cpu", torch.int8, use_subtests=True):
                    with subtest(self), rules(self):
                        self.assertTrue(len(x.input) == 2)
        """
    assert run(source, op=neg()).texts["T.test"].count("False is not true") == 2
