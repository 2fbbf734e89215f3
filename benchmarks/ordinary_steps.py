"""Real attempts and CUDA contexts of a miss, and of the same question asked again.

    HPO_BATCH_DEVICE=cpu python -m benchmarks.ordinary_steps [NAME...]
    python -m tests.null_gpu --mib 4096 python -m benchmarks.ordinary_steps [NAME...]

The null GPU counts the contexts. It computes no values, so the steps that follow their data run on the CPU.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

import hpo_batch as hb
from benchmarks import workloads
from benchmarks.workloads import ADAMW, classifier, classify, labelled, mlp
from tests import null_gpu

BUDGET = {"cpu": "16MiB", "cuda": "256MiB"}


def plain():
    return classifier(mlp(64, 1024, 10), labelled(64))


def with_validation():
    return replace(plain(), evaluate=classify)


def stepping(step):
    return hb.Workload(mlp(64, 1024, 10), labelled(64), step=step, optimizer=ADAMW)


def gradient_scaler():
    scaler = torch.amp.GradScaler(hb.Prober().device.type)

    def step(model, batch, optimizer):
        optimizer.zero_grad()
        scaler.scale(classify(model, batch)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    return stepping(step)


def pinned_memory_and_streams():
    def train(model, loader, optimizer):
        stream = torch.cuda.Stream()
        for batch in loader:
            with torch.cuda.stream(stream):
                batch = [part.pin_memory().cuda(non_blocking=True) for part in batch]
            torch.cuda.current_stream().wait_stream(stream)
            for part in batch:
                part.record_stream(torch.cuda.current_stream())
            optimizer.zero_grad()
            classify(model, batch).backward()
            optimizer.step()

    return hb.Workload(mlp(64, 1024, 10), labelled(64), train=train, optimizer=ADAMW)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 512)

    def forward(self, frames, lengths):
        packed = pack_padded_sequence(frames, lengths.cpu(), batch_first=True)
        return self.head(pad_packed_sequence(self.cells(packed)[0], batch_first=True)[0])


def recordings():
    def pad(rows):
        rows = sorted(rows, key=len, reverse=True)
        return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])

    return DataLoader([torch.randn(4 + index % 5, 8) for index in range(2000)], collate_fn=pad)


def packed_sequences():
    return hb.Workload(
        Tagger(), recordings(), loss=lambda model, batch: model(*batch).mean(), optimizer=ADAMW
    )


def ctc_loss():
    def loss(model, batch):
        frames, lengths = batch
        scores = model(frames).log_softmax(-1).transpose(0, 1)
        targets = torch.arange(1, 5, device=frames.device).expand(len(frames), 4)
        return F.ctc_loss(scores, targets, lengths.cpu(), lengths.cpu() // 2)

    return hb.Workload(mlp(8, 512), recordings(), loss=loss, optimizer=ADAMW)


def sft_trainer():
    from benchmarks.scripts import hugging_face
    from hpo_batch.integrations.transformers import workload

    return workload(hugging_face.sft_trainer(hugging_face.rows(2000), hb.Prober().device))


def few_samples_that_branch():
    """One sample more does not fit, and much of the budget is left over."""
    return replace(workloads.branch_on_data(), data=labelled(300, 64), model=flat_mlp())


def validated_and_branching():
    return replace(few_samples_that_branch(), evaluate=classify)


def flat_mlp():
    return nn.Sequential(mlp(64, 1024, 10), nn.Flatten())


ORDINARY = [plain, with_validation, gradient_scaler, packed_sequences, ctc_loss, sft_trainer]
FOLLOW_THEIR_DATA = [workloads.branch_on_data, few_samples_that_branch, validated_and_branching]
STEPS = {
    "cpu": [*ORDINARY, *FOLLOW_THEIR_DATA, workloads.routed_experts, workloads.sparse_embedding],
    "cuda": [*ORDINARY, pinned_memory_and_streams, *FOLLOW_THEIR_DATA],
}


def asked(probe):
    contexts = null_gpu.contexts_made if null_gpu.active() else int
    before, limit = contexts(), probe()
    return limit.max_batch, len(limit.attempts), contexts() - before


def main(names):
    kind = hb.Prober().device.type
    print("On the null GPU, which is not a GPU." if null_gpu.active() else f"On the {kind}.")
    print(f"{'':26} {'limit':>6} {'miss: attempts, contexts':>26} {'again: attempts, contexts':>26}")
    for build in STEPS[kind]:
        if not names or build.__name__ in names:
            with tempfile.TemporaryDirectory() as folder:
                probe = partial(hb.Prober(store=f"{folder}/store.db", budget=BUDGET[kind]).probe, build())
                (limit, *miss), (_, *again) = asked(probe), asked(probe)
            print(f"{build.__name__:26} {limit:6} {miss!s:>26} {again!s:>26}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
