"""Seeding of every random generator that a test is likely to use."""

import random

import numpy as np
import torch

from devtest._base import settings
from devtest.devices.registry import active_types


def set_rng_seed(seed: int | None = None) -> None:
    """Seed torch, NumPy and ``random``, by default with the seed of the run."""
    if seed is None:
        seed = settings.run_options().seed
    # torch.manual_seed formats a stack trace for each back end that is absent, and takes 100 us.
    torch.default_generator.manual_seed(seed)
    for device_type in active_types():
        device_type.seed(seed)
    np.random.seed(seed % settings.SEED_LIMIT)
    random.seed(seed)
