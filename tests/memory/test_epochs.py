"""The replay of epochs, on steps that are small enough to follow by hand."""

from hpo_batch.memory.curve import Curve
from hpo_batch.memory.epochs import TracedSteps, fits_epochs
from hpo_batch.records import Breakdown
from hpo_batch.units import MIB

WORKSPACE = 12 * MIB


def traced(steps_at):
    curve = Curve.fit(
        {size: [event for step in steps_at(size) for event in step] for size in (2, 3)},
        caching=True,
        resident=Breakdown(),
    )
    lengths = [len(step) for step in steps_at(2)]
    return TracedSteps(curve, tuple(sum(lengths[: end + 1]) for end in range(len(lengths))))


# The workspace comes first, and then each step takes and frees 10 MiB for each sample.
TRAINING = traced(lambda n: [[], [WORKSPACE, 10 * MIB * n, ~1], [10 * MIB * n, ~2], [10 * MIB * n, ~3]])
# Here the workspace comes after a freed tensor, and so is cut from its segment.
VALIDATION = traced(lambda n: [[], [MIB * n * 6, ~0, WORKSPACE], *([MIB * n * 6, ~k] for k in range(2, 6))])


def test_training_alone_needs_its_tensors():
    assert TRAINING.can_go_on()
    assert fits_epochs(TRAINING, 100, caps=(1012 * MIB,))
    assert not fits_epochs(TRAINING, 100, caps=(1010 * MIB,))


def test_validation_that_comes_first_pins_a_segment_even_if_the_cache_is_emptied():
    assert not fits_epochs(TRAINING, 100, VALIDATION, 100, caps=(1500 * MIB,), empties_cache=True)
    assert fits_epochs(TRAINING, 100, VALIDATION, 100, caps=(1600 * MIB,))
    assert fits_epochs(TRAINING, 100, VALIDATION, 10, caps=(1060 * MIB,))


def test_steps_that_differ_cannot_be_foreseen():
    assert not traced(lambda n: [[], [n, ~0], [n, ~1], [n, n, ~2, ~3]]).can_go_on()
