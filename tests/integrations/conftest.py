import pytest
import torch

import hpo_batch as hb


@pytest.fixture(autouse=True)
def quick_small_models():
    """Threads that wait for each other cost more than the training."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def prober(tmp_path):
    """Makes probers that share a store. They have no margin, so that the oracle judges the probe alone."""

    def make(budget="1GiB", margin=0, **options):
        return hb.Prober(store=tmp_path / "store.db", device="cpu", budget=budget, margin=margin, **options)

    return make


@pytest.fixture
def inline(prober):
    return lambda budget: prober(budget, margin=0.02, isolation="inline")
