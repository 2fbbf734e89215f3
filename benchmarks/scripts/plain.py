"""Loops that are written by hand."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import hpo_batch as hb
from benchmarks.scripts import ASKED, EPOCHS, VOCABULARY, images, scale, script, texts


def conv_net(device, outputs=10):
    channels = 96 * scale(device)
    layers = [nn.Conv2d(3, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@script(images)
def optuna_tutorial(training, validation, device):
    """The loop of Optuna's PyTorch example, with so many classes that the outputs matter."""
    layers = [nn.Linear(768, 4), nn.ReLU(), nn.Dropout(0.2), nn.Linear(4, 12_000 * scale(device))]
    model = nn.Sequential(*layers, nn.LogSoftmax(dim=1)).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def loss_of(model, batch):
        return F.nll_loss(model(batch[0].flatten(1)), batch[1])

    work = hb.Workload(model, training, loss=loss_of, optimizer=optimizer)
    yield (plan := hb.check(None, work, ASKED, too_big="shrink"))

    for _ in range(EPOCHS):
        model.train()
        for data, target in DataLoader(training, plan.batch_size, shuffle=True):
            data, target = data.view(data.size(0), -1).to(device), target.to(device)
            optimizer.zero_grad()
            output = model(data)
            loss = F.nll_loss(output, target)
            loss.backward()
            optimizer.step()
        model.eval()
        correct = 0
        with torch.no_grad():
            for data, target in DataLoader(validation, plan.batch_size):
                data, target = data.view(data.size(0), -1).to(device), target.to(device)
                output = model(data)
                pred = output.argmax(dim=1, keepdim=True)
                correct += pred.eq(target.view_as(pred)).sum().item()


@script(images)
def mixed_precision_ema(training, validation, device):
    """A scaler, accumulation, clipping, a schedule, an EMA, a progress bar, TensorBoard and checkpoints."""
    model = conv_net(device).to(device)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    scaler, writer = torch.amp.GradScaler(device.type), SummaryWriter("runs")
    dtype = torch.float16 if device.type == "cuda" else torch.bfloat16

    def train(model, loader, optimizer):
        model.train()
        total = 0.0
        for step, (x, y) in enumerate(bar := tqdm(loader), 1):
            x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
            with torch.autocast(device.type, dtype):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss / 2).backward()
            if step % 2 == 0 or step == len(loader):
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                scheduler.step()
                ema.update_parameters(model)
            total += loss.item() * len(x)
            bar.set_postfix(loss=loss.item())
            writer.add_scalar("loss", loss.item(), step)
        torch.save(model.state_dict(), "last.pt")
        return total / len(loader.dataset)

    @torch.no_grad()
    def validate(model, loader):
        ema.eval()
        correct = sum((ema(x.to(device)).argmax(1) == y.to(device)).sum().item() for x, y in loader)
        return correct / len(loader.dataset)

    work = hb.Workload(model, training, train=train, validate=validate, optimizer=optimizer)
    yield (plan := hb.check(None, work, ASKED, too_big="shrink"))

    for _ in range(EPOCHS):
        train(model, DataLoader(training, plan.batch_size, shuffle=True), optimizer)
        validate(model, DataLoader(validation, plan.eval_batch_size))
    writer.close()


@script(images)
def gan(training, validation, device):
    """Two models and two optimizers, and a gradient penalty on every fourth step."""
    generator = nn.Sequential(nn.Linear(16, 768), nn.Tanh(), nn.Unflatten(1, (3, 16, 16)))
    models = nn.ModuleDict({"generator": generator, "critic": conv_net(device, 1)}).to(device)
    optimizers = [torch.optim.Adam(part.parameters()) for part in models.values()]

    def train(models, loader, optimizers):
        for step, (real, _) in enumerate(loader, 1):
            real = real.to(device).requires_grad_(step % 4 == 0)
            fake = models["generator"](torch.randn(len(real), 16, device=device))
            score = models["critic"](real)
            loss = F.softplus(-score).mean() + F.softplus(models["critic"](fake.detach())).mean()
            if real.requires_grad:
                (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
                loss = loss + slope.square().mean()
            optimizers[1].zero_grad()
            loss.backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            F.softplus(-models["critic"](fake)).mean().backward()
            optimizers[0].step()

    work = hb.Workload(models, training, train=train, optimizer=optimizers)
    yield (plan := hb.check(None, work, ASKED, too_big="shrink"))

    for _ in range(EPOCHS):
        train(models, DataLoader(training, plan.batch_size, shuffle=True), optimizers)


class Translator(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, words)
        self.encoder, self.decoder = (nn.GRU(8, 8, batch_first=True) for _ in range(2))

    def forward(self, source, lengths, target):
        packed = pack_padded_sequence(self.embed(source), lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.decoder(self.embed(target), self.encoder(packed)[1])[0])


def pad_pairs(rows):
    tokens = pad_sequence([torch.tensor(row[::4]) for row in rows], batch_first=True)
    return tokens, torch.tensor([len(row[::4]) for row in rows]), tokens.clone()


@script(texts)
def gru_seq2seq(training, validation, device):
    """Packed sequences, whose lengths stay on the host, and a validation loader of its own."""
    model = Translator(2048 * scale(device)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    loader_of = partial(DataLoader, collate_fn=pad_pairs)

    def run_epoch(model, loader, optimizer=None):
        model.train(optimizer is not None)
        total = 0.0
        for source, lengths, target in loader:
            source, target = source.to(device), target.to(device)
            with torch.set_grad_enabled(model.training):
                logits = model(source, lengths, target[:, :-1])
                loss = F.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten(), ignore_index=0)
            if optimizer:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            total += loss.item()
        return total / len(loader)

    functions = {"train": run_epoch, "validate": run_epoch, "eval_data": loader_of(validation, ASKED)}
    work = hb.Workload(model, loader_of(training), optimizer=optimizer, **functions)
    yield (plan := hb.check(None, work, ASKED, too_big="shrink"))

    for _ in range(EPOCHS):
        run_epoch(model, loader_of(training, plan.batch_size, shuffle=True), optimizer)
        run_epoch(model, loader_of(validation, plan.eval_batch_size))
