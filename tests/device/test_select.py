import numpy as np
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


@pytest.mark.parametrize(
    ("given", "name"),
    [("cuda", "cuda:0"), ("GPU", "cuda:0"), ("0", "cuda:0"), ("CPU", "cpu"), (" 'cpu' ", "cpu")]
    + [
        (one, "cuda:1")
        for one in (
            "cuda:1",
            1,
            "1",
            "CUDA:1",
            "cuda: 1",
            "cuda1",
            "gpu:01",
            '"1"\n',
            torch.device("cuda:1"),
            np.int64(1),
        )
    ],
)
def test_making_a_prober_does_not_start_cuda(two_cards, given, name):
    assert hb.Prober(device=given).device == torch.device(name)


def test_a_bare_cuda_is_the_current_card(two_cards, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert hb.Prober(device="cuda").device == torch.device("cuda:1")


def test_a_card_beyond_the_visible_ones_is_refused(two_cards):
    with pytest.raises(hb.Error, match="cuda:0 to cuda:1"):
        hb.Prober(device="cuda:2")


@pytest.mark.parametrize(
    ("given", "cause"),
    [(text, "not a device") for text in ("0,1", "-1", -1, True, 0.5, "", "cuda:", "A100", "\0", "\ud800")]
    + [("cuda:256", "cuda:0 to cuda:1"), ("MPS", "not supported")],
    ids=ascii,
)
def test_what_names_no_single_gpu_is_refused(two_cards, given, cause):
    with pytest.raises(hb.Error, match=cause):
        hb.Prober(device=given)


def test_the_variable_is_read_like_the_argument(two_cards, monkeypatch):
    monkeypatch.setenv("HPO_BATCH_DEVICE", '"1"')
    assert hb.Prober().device == torch.device("cuda:1")
