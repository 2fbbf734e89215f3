"""What earlier releases answered. If a signature changes, every lab's stored rows stop hitting."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import hpo_batch as hb
from tests.gpu import truth
from tests.models import classify, mlp, workload
from tests.probe import released

pytestmark = pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="recorded on torch 2.14")
ON_A_GPU = pytest.mark.null_gpu(gpu="T4", mib=4096, shared=True)


def encoder():
    return nn.Sequential(
        nn.Unflatten(1, (2, 8)), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Flatten()
    )


def uneven_texts():
    texts = [torch.arange(length) for length in range(3, 11)]
    loader = torch.utils.data.DataLoader(texts, 2, collate_fn=nn.utils.rnn.pad_sequence)
    return workload(nn.Embedding(16, 8), loader, loss=lambda model, batch: model(batch).mean())


WORKLOADS = {
    "mlp": (workload, "751f7137d4744dcf"),
    "bfloat16": (lambda: workload(mlp, autocast=torch.bfloat16), "b2378abfb51cc069"),
    "encoder": (lambda: workload(encoder()), "0fcbbc2fb4ad202e"),
    "step": (lambda: workload(step=released.clipped_step, evaluate=classify), "bb455672acd693c7"),
    "loader": (uneven_texts, "559fa3bca265b4fc"),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_signature_is_the_first_releases(name):
    build, signature = WORKLOADS[name]
    work = replace(build(), keeps_outputs=False)  # the released loop let the outputs go
    assert hb.Prober(budget="16MiB").probe(work, up_to=4).signature[:16] == signature


@pytest.mark.parametrize("name", released.CASES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def test_the_answer_is_the_second_releases_in_no_more_attempts(name, device, tmp_path):
    then = json.loads(released.RECORDED.read_text())[f"{name}-{device}"]
    now = released.answers(name, device, tmp_path / "store.db")
    assert now["signature"] == then["signature"]
    is_lowered = (name, device) == ("encoder", "cuda")  # the next test shows why
    assert now["sizes"] == pytest.approx(then["sizes"], rel=0.05 if is_lowered else 0.03)
    assert all(ours <= theirs for ours, theirs in zip(now["attempts"], then["attempts"], strict=True)), now


@ON_A_GPU
def test_the_encoder_trains_with_a_last_batch_that_the_second_releases_size_did_not_allow():
    work = released.CASES["encoder"][0]()

    def train(size):
        batches = (batch for _ in range(3) for batch in truth._batches(work, size, 3, 7 / 8))
        with truth.capped(512 * 2**20):
            model = work.model().cuda()
            truth._train_epoch(work, model, work.optimizer(model.parameters()), batches)

    train(hb.Prober(budget="512MiB").probe(work).max_batch)
    with pytest.raises(torch.OutOfMemoryError):
        train(json.loads(released.RECORDED.read_text())["encoder-cuda"]["sizes"][0])
