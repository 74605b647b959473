"""A real model on the simulator. It needs transformers and a download: ``tox -e transformers``."""

import copy

import pytest
import torch
from harness import devtest

from devtest import assert_close

pytestmark = pytest.mark.transformers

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


@pytest.mark.forked_with_sim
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


TRAINING_PROGRAM = """
import sys, torch, transformers

name, text = sys.argv[1:]
tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
loader = torch.utils.data.DataLoader(tokens.expand(8, -1), 2, num_workers=1, pin_memory=True)

def start():
    model = transformers.AutoModelForCausalLM.from_pretrained(name).cuda().train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    return model, optimizer, torch.GradScaler(init_scale=128)

def step(model, optimizer, scaler, batch):
    assert batch.is_pinned()
    batch = batch.cuda(non_blocking=True)
    with torch.autocast("cuda"):
        output = model(batch, labels=batch)
    assert output.logits.is_cuda and output.logits.dtype == torch.float16
    optimizer.zero_grad()
    scaler.scale(output.loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return output.loss.item()

parts = start()
losses = [step(*parts, batch) for batch in loader]
assert losses[-1] < losses[0] - 1, losses

torch.save([part.state_dict() for part in parts], "checkpoint.pt")
resumed = start()
for part, state in zip(resumed, torch.load("checkpoint.pt")):
    part.load_state_dict(state)
next_losses = []
for each in (parts, resumed):
    torch.manual_seed(0)
    next_losses.append([step(*each, tokens.pin_memory()) for _ in range(2)])
assert next_losses[0] == next_losses[1], next_losses
print("trained")
"""


def test_distilgpt2_trains_in_mixed_precision_on_simulated_cuda_and_resumes(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING_PROGRAM, encoding="utf-8")
    done = devtest(tmp_path, "simulate", "train.py", MODEL, " ".join(TEXTS))
    assert (done.returncode, done.stdout) == (0, "trained\n"), done.stderr
