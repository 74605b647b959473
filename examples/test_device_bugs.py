"""A model with four typical device bugs, which the CPU cannot show and the sim device does.

``python test_device_bugs.py`` passes. With ``--device sim``, each test fails at its faulty line.
"""

import numpy as np
import torch
from torch import nn

from devtest import TestCase, instantiate_device_type_tests, run_tests

WORDS, WIDTH, LENGTH = 50, 8, 6


class TinyLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)

    def embed(self, tokens):
        steps = torch.arange(tokens.shape[-1])
        return self.words(tokens) + self.positions(steps)  # BUG: steps was made without device=.

    def attend(self, x):
        scores = x @ x.mT
        scores = scores.masked_fill(self.future, -torch.inf)  # BUG: .to() moves only buffers.
        return scores.softmax(-1) @ x

    def perplexity(self, losses):
        return np.exp(losses.detach().numpy().mean())  # BUG: NumPy needs .cpu() first.

    def sample(self, logits, seed):
        generator = torch.Generator().manual_seed(seed)
        return logits.softmax(-1).multinomial(1, generator=generator)  # BUG: a CPU generator.


class TestModel(TestCase):
    def test_embed(self, device):
        tokens = torch.randint(WORDS, (2, LENGTH), device=device)
        self.assertEqual(TinyLanguageModel().to(device).embed(tokens).shape, (2, LENGTH, WIDTH))

    def test_the_first_position_sees_only_itself(self, device):
        x = torch.randn(LENGTH, WIDTH, device=device)
        self.assertEqual(TinyLanguageModel().to(device).attend(x)[0], x[0])

    def test_perplexity(self, device):
        losses = torch.zeros(3, device=device)
        self.assertEqual(TinyLanguageModel().to(device).perplexity(losses), 1)

    def test_a_seed_repeats_the_sample(self, device):
        model, logits = TinyLanguageModel().to(device), torch.zeros(WORDS, device=device)
        self.assertEqual(model.sample(logits, seed=7), model.sample(logits, seed=7))


instantiate_device_type_tests(TestModel, globals())

if __name__ == "__main__":
    run_tests()
