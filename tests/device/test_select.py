import pytest
import torch

import hpo_batch as hb


@pytest.fixture
def two_cards(monkeypatch):
    def start_cuda():
        pytest.fail("After this call, no forked process can use CUDA.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("is_available", "current_device", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, start_cuda)


@pytest.mark.parametrize(("given", "name"), [("cuda", "cuda:0"), ("cuda:1", "cuda:1"), (1, "cuda:1")])
def test_making_a_prober_does_not_start_cuda(two_cards, given, name):
    assert hb.Prober(device=given).device == torch.device(name)


def test_a_bare_cuda_is_the_current_card(two_cards, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert hb.Prober(device="cuda").device == torch.device("cuda:1")


def test_a_card_beyond_the_visible_ones_is_refused(two_cards):
    with pytest.raises(hb.Error, match="cuda:0 to cuda:1"):
        hb.Prober(device="cuda:2")
