"""Wrong hits: after one workload is stored, each that differs from it in one thing must miss."""

import tempfile

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hpo_batch as hb

TWINS = {
    "heads": {"heads": 4},
    "length": {"length": 24},
    "optimizer": {"optimizer": torch.optim.RMSprop},
    "frozen layers": {"frozen": True},
    "an unused buffer": {"buffer": 1000},
    "chunk size": {"chunk": 16},
    "autocast": {"autocast": torch.bfloat16},
    "dropout": {"dropout": 0.0},
}
SAME = {
    "seed": {"seed": 1},
    "learning rate": {"lr": 0.5},
    "dropout rate": {"dropout": 0.3},
    "name": {"name": "x"},
}


def encoder(
    *,
    heads=1,
    length=16,
    optimizer=torch.optim.Adam,
    frozen=False,
    buffer=0,
    chunk=1024,
    dropout=0.1,
    seed=0,
    lr=1e-3,
    **options,
):
    torch.manual_seed(seed)
    model = nn.TransformerEncoderLayer(32, heads, 64, dropout, batch_first=True)
    model.linear1.requires_grad_(not frozen)
    if buffer:
        model.register_buffer("unused", torch.zeros(buffer))

    def loss(model, batch):
        return sum(
            checkpoint(model, part, use_reentrant=False).square().mean() for part in batch.split(chunk)
        )

    return hb.Workload(
        model,
        lambda size: torch.randn(size, length, 32),
        loss=loss,
        optimizer=lambda parameters: optimizer(parameters, lr=lr),
        **options,
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget="16MiB")
        prober.probe(encoder(), up_to=512)
        hits = {
            name: not prober.probe(encoder(**change), up_to=512).attempts
            for name, change in (TWINS | SAME).items()
        }
    for name, is_hit in hits.items():
        print(f"{name}: {'hit' if is_hit else 'miss'}")
    print(f"wrong hits: {sum(hits[name] for name in TWINS)} of {len(TWINS)} (target 0)")
    print(f"right hits: {sum(hits[name] for name in SAME)} of {len(SAME)} (target all)")


if __name__ == "__main__":
    main()
