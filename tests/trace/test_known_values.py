"""A step that reads only its batch's integers is traced exactly, and other integers are a miss."""

import os
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils.data import TensorDataset

import hpo_batch as hb
from tests.models import MIB, classify, mlp, workload
from tests.oracle import training_peak
from tests.trace.traces import trace_of
from tests.workloads.steps import ctc_loss


def probe(work, up_to=None):
    return hb.Prober(budget=2 * MIB, isolation="inline").probe(work, up_to)


def packed_in_any_order():
    def loss(model, batch):
        packed = pack_padded_sequence(batch[0].transpose(0, 1), batch[1], enforce_sorted=False)
        return pad_packed_sequence(model(packed)[0], total_length=4)[0].mean()

    def data(size):
        return torch.randn(size, 4, 8), torch.randint(1, 4, (size,))

    return workload(nn.RNN(8, 128), data, loss=loss)


def packed_by_the_loader():
    def data(size):
        return pack_sequence([torch.ones(3 + index % 2, 8) for index in range(size)], enforce_sorted=False)

    return workload(nn.LSTM(8, 64), data, loss=lambda model, batch: model(batch)[0].data.mean())


def ctc_with_lists():
    def loss(model, batch):
        scores, count = model(batch[0]).view(len(batch[0]), 16, 64).transpose(0, 1), len(batch[0])
        return F.ctc_loss(scores, batch[1].repeat(6) + 1, [16] * count, [6] * count, reduction="sum")

    return workload(mlp(16, 1024), loss=loss)


@pytest.mark.parametrize("build", [packed_in_any_order, ctc_loss, packed_by_the_loader, ctc_with_lists])
def test_sequences_are_sized_safely_and_then_hit(build):
    limit, again = probe(build()), probe(build())
    assert (again.max_batch, again.attempts) == (limit.max_batch, ())
    assert len(limit.attempts) <= 2
    assert 0.8 * 2 * MIB < training_peak(build(), limit.max_batch) <= 2 * MIB


def padded_texts(length):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(4, 16)
            self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)

        def forward(self, ids):
            return self.layers(self.embedding(ids), src_key_padding_mask=ids == 0).mean()

    def run(model, ids):
        return model(ids)

    return workload(
        Encoder, lambda size: (torch.arange(40) < length).long().repeat(size, 1), loss=run, evaluate=run
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.null_gpu(shared=True))])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_validates_with_a_padding_mask_is_a_hit_and_with_less_padding_a_miss(device):
    prober = hb.Prober(device=device, budget="256MiB")
    attempts = [prober.probe(padded_texts(length), 32).attempts for length in (10, 10, 30)]
    assert attempts[0] and not attempts[1] and attempts[2]


def texts_for_transformers(kind, padding):
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    if kind == "causal":
        config = transformers.LlamaConfig(num_attention_heads=2, use_cache=False, **sizes)
        model = transformers.LlamaForCausalLM(config)
    else:
        config = transformers.BertConfig(num_attention_heads=2, attention_probs_dropout_prob=0, **sizes)
        model = transformers.BertForMaskedLM(config)
    ids, mask = torch.ones(2, 100, 96, dtype=torch.int64)
    mask[1:, 96 - padding :] = 0
    return workload(
        model, TensorDataset(ids, mask), loss=lambda model, batch: model(*batch, labels=batch[0]).loss
    )


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_transformers_builds_a_mask_only_for_padding_so_a_padded_batch_is_not_an_unpadded_ones_hit(kind):
    whole, padded, again = (probe(texts_for_transformers(kind, padding)) for padding in (0, 20, 20))
    assert padded.max_batch < whole.max_batch
    assert 0.8 * 2 * MIB < training_peak(texts_for_transformers(kind, 20), padded.max_batch) <= 2 * MIB
    assert (again.max_batch, again.attempts) == (padded.max_batch, ())


def test_a_causal_model_with_no_mask_is_a_hit_at_a_single_sample_too():
    work = texts_for_transformers("causal", 0)
    work = replace(work, loss=lambda model, batch: model(batch[0], labels=batch[0]).loss)
    prober = hb.Prober(budget=2 * MIB, isolation="inline")
    assert [hb.check(None, work, 1, prober=prober).limit.attempts for _ in range(2)] == [(1,), ()]


def labelled_tokens(count_of):
    """All samples have one shape, and only their labels say how many tokens the loss takes."""
    labels = torch.full((200, 16), -100)
    for index, row in enumerate(labels):
        row[: count_of(index)] = 1

    def loss(model, batch):
        is_labelled = batch[1] != -100
        return F.cross_entropy(model(batch[0][is_labelled]), batch[1][is_labelled])

    return workload(mlp(4, 512), TensorDataset(torch.randn(200, 16, 4), labels), loss=loss)


def test_more_labels_in_the_same_shapes_are_a_miss_though_the_first_samples_are_the_same():
    light, heavy = labelled_tokens(lambda _: 4), labelled_tokens(lambda index: 4 if index in (0, 199) else 16)
    first, second = probe(light), probe(heavy)
    assert first.signature == second.signature
    assert second.attempts and second.max_batch < first.max_batch / 3
    assert probe(light).attempts == ()


def reading(read):
    """A step that allocates 1,000 floats for each unit of what it reads from the labels 0, 1, 2 and so on."""

    def loss(model, batch):
        count = read(batch[1].clone(), model(batch[0]))
        return classify(model, batch) + torch.ones(1000 * int(count)).sum()

    return workload(data=lambda size: (torch.randn(size, 16), torch.arange(size) % 4), loss=loss)


def changed_through_a_view(labels, scores):
    labels[1:].mul_(5)
    return labels.sum()


def changed_through_numpy(labels, scores):
    labels.numpy()[0] = 7
    return labels.sum()


def overwritten_by_scores(labels, scores):
    labels[:1].copy_(scores.argmax(1)[:1])
    return labels.sum()


@pytest.mark.parametrize(
    ("read", "count"),
    [
        (lambda labels, _: labels.max(), 3),
        (lambda labels, _: sum(labels.tolist()), 6),
        (lambda labels, _: len(labels.repeat_interleave(labels)), 6),
        (lambda labels, _: len((labels // 2).unique()), 2),
        (lambda labels, _: (labels.float() * 1.5).ceil().sum(), 10),
        (lambda labels, scores: len(scores[labels > 0]), 3),
        (lambda labels, scores: len(scores.masked_select((labels > 1)[:, None])), 8),
        (lambda _, scores: scores.new_full((3,), 3, dtype=torch.long).sum(), 9),
        (changed_through_a_view, 30),
        (changed_through_numpy, 13),
    ],
)
def test_what_follows_from_the_labels_is_known(read, count):
    found = trace_of(reading(read), 4)
    assert found.exact, found.error
    assert 4000 * count in found.events


@pytest.mark.parametrize(
    "read",
    [
        overwritten_by_scores,
        lambda labels, scores: (labels == scores.argmax(1)).sum(),
        lambda labels, _: labels.random_(3).sum(),
        lambda labels, _: len(labels[torch.rand(len(labels)) > 0.5]),
    ],
)
def test_what_weights_or_chance_have_touched_is_not(read):
    assert not trace_of(reading(read), 4).exact


def test_a_row_is_only_a_hint_if_real_steps_had_other_integers_than_the_trace():
    def data(size):
        return torch.randn(size, 16), torch.ones(size, dtype=torch.long), torch.tensor(list(os.urandom(8)))

    work = replace(reading(lambda labels, _: labels.max()), data=data)
    assert probe(work, 8).attempts == probe(work, 8).attempts == (8,)


def test_a_head_that_the_batch_does_not_choose_is_still_counted():
    heads = nn.ModuleList(mlp(16, 4096, 4) for _ in range(2))
    work = workload(heads, loss=lambda model, batch: classify(model[int(batch[1].max()) // 9], batch))
    limit = hb.Prober(budget=8 * MIB, isolation="inline").probe(work, 2)
    assert limit.peak_bytes > 4 * sum(weight.nbytes for weight in heads.parameters())
    assert limit.peak_bytes > trace_of(work).peak_bytes


def test_a_step_that_follows_its_data_takes_one_attempt_when_it_is_asked_again():
    def loss(model, batch):
        value = model(batch).mean()
        return value / 2 if value > 100 else value

    work = workload(mlp(16, 256, 4), lambda size: torch.randn(size, 165, 16), loss=loss)
    limit = probe(work)
    assert limit.max_batch + 1 in limit.attempts, "with room to spare, only real steps rule a size out"
    assert probe(work).attempts == (limit.max_batch,)
