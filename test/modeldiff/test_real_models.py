"""Pretrained models in bfloat16 against float32. They need a download: ``tox -e transformers``."""

import copy

import pytest
import torch
import torch.nn.functional as F
from modeldiff import planted

from devtest import assert_models_close, diff_models, diff_runs, record

pytestmark = pytest.mark.transformers

GPT2, RESNET = "distilbert/distilgpt2", "microsoft/resnet-50"
TEXT = "Write a test once, run it on every device, dtype and operator, and trust the verdict."


@pytest.fixture(scope="module")
def gpt2():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager")
    return model, dict(transformers.AutoTokenizer.from_pretrained(GPT2)(TEXT, return_tensors="pt"))


@pytest.fixture(scope="module")
def resnet():
    import transformers

    generator = torch.Generator().manual_seed(5)
    octaves = (torch.randn(1, 3, n, n, generator=generator) for n in (5, 20, 80))
    image = sum(F.interpolate(octave, size=224, mode="bicubic") for octave in octaves) / 2
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    return model, {"pixel_values": image}


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_the_clean_model_passes(name, request):
    reference, inputs = request.getfixturevalue(name)
    candidate = copy.deepcopy(reference).bfloat16()
    assert_models_close(reference, candidate, **inputs)
    for folder, model in (("a", reference), ("b", candidate)):
        with record(model, folder), torch.no_grad():
            model(
                **{k: x.to(model.dtype) if x.is_floating_point() else x for k, x in inputs.items()}
            )
    assert (result := diff_runs("a", "b")).passed, result


def test_fused_attention_passes(gpt2):
    reference, inputs = gpt2
    fused = type(reference).from_pretrained(GPT2, attn_implementation="sdpa", dtype=torch.bfloat16)
    assert_models_close(reference, fused, **inputs)


def cases():
    unseen = pytest.mark.xfail(reason="every variance there is above 30", strict=True)
    for name, bugs in (("gpt2", planted.GPT2), ("resnet", planted.RESNET)):
        for bug, module in bugs.items():
            marks = [unseen] * ((name, bug) == ("resnet", planted.large_eps))
            yield pytest.param(name, bug, module, id=f"{name}-{bug.__name__}", marks=marks)


@pytest.mark.parametrize(("name", "bug", "module"), list(cases()))
def test_a_bug_is_attributed_to_its_module_alone(name, bug, module, request):
    reference, inputs = request.getfixturevalue(name)
    candidate = copy.deepcopy(reference).bfloat16()
    bug(candidate.get_submodule(module))
    assert diff_models(reference, candidate, **inputs).guilty == [module]
