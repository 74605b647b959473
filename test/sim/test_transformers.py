"""A real model on sim. It needs transformers and a download: ``tox -e transformers``."""

import copy

import pytest
import torch

from devtest import assert_close

pytestmark = [pytest.mark.transformers, pytest.mark.forked_with_sim]

MODEL = "distilbert/distilgpt2"
TEXTS = ["Write a test once, and run it on every device.", "Trust the verdict."]


def training_step(model, batch):
    """Return the loss, the gradients, and the loss of the updated model."""
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loss = model.train()(**batch).loss
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        after = model.eval()(**batch).loss
    return loss, {name: weight.grad for name, weight in model.named_parameters()}, after


def test_distilgpt2_takes_the_same_training_step_as_on_the_cpu():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    # Its downloadable kernels know a fixed list of devices.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False)
    with torch.no_grad():
        before = model(**batch).loss

    on_sim = copy.deepcopy(model).to("sim")
    expected = training_step(model, batch)
    actual = training_step(on_sim, batch.to("sim"))
    assert actual[0].is_sim and actual[2] < before
    assert_close(actual, expected, check_device=False)
    assert_close(on_sim.state_dict(), model.state_dict(), check_device=False)
