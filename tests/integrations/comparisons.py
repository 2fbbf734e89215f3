import itertools
import random

import numpy as np
import pytest
import torch

SCALARS = 256  # bytes: a trainer's running loss and logged values


def generator_states():
    return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()


def assert_same_bits(first, second):
    for one, other in zip(first.state_dict().values(), second.state_dict().values(), strict=True):
        assert torch.equal(one, other)


def assert_same_training(split, whole):
    """Two recorders saw the same learning rates, gradients and losses."""
    assert [rate for rate, _ in split.updates] == [rate for rate, _ in whole.updates]
    assert len(whole.updates) > 2
    for (_, ours), (_, theirs) in zip(split.updates, whole.updates, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()
    assert split.losses == pytest.approx(whole.losses, rel=1e-5)


def assert_same_course(shrunk, whole):
    """More updates went through the same learning rates, and stayed about equally long at each."""
    stays = [(rate, len(list(updates))) for rate, updates in itertools.groupby(shrunk)]
    assert [rate for rate, _ in stays] == whole
    assert len(shrunk) > len(whole) > 2
    assert all(abs(count - len(shrunk) / len(whole)) < 1 for _, count in stays)
