"""Whole training scripts in the forms that people write, each with our few lines added.

A script is a generator function of its data and its device. It yields its plan once it has one, and then
trains for two epochs. `scale` makes the models heavier on a GPU, where memory comes in segments of 20 MiB.
"""

import torch
from torch.utils.data import TensorDataset

EPOCHS = 2
# Every script asks for this, which is too much, so that a size decides.
ASKED = 128
SAMPLES, VALIDATION_SAMPLES = 150, 70
VOCABULARY = 512

SCRIPTS = {}


def script(make_samples):
    """Register a script. `make_samples(count)` makes its data, which the budget does not cover."""

    def register(function):
        SCRIPTS[function.__name__] = function, make_samples
        return function

    return register


def scale(device):
    return 32 if device.type == "cuda" else 1


def images(count):
    return TensorDataset(torch.randn(count, 3, 16, 16), torch.randint(10, (count,)))


def texts(count):
    """Most are short, and one in ten has the full length."""
    lengths = [32 if index % 10 == 3 else 8 + index % 16 for index in range(count)]
    return [torch.randint(3, VOCABULARY, (length,)).tolist() for length in lengths]
