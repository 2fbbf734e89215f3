"""A script that trains with skorch."""

import torch
from skorch import NeuralNetClassifier
from skorch.helper import predefined_split
from torch import nn

import hpo_batch as hb
from benchmarks.scripts import ASKED, EPOCHS, images, script
from benchmarks.scripts.plain import classify, conv_net


@script(images)
def skorch_fit(training, validation, device):
    """`fit` makes its own loaders, so the step is described."""
    model = conv_net(device)

    work = hb.Workload(model, training, loss=classify, evaluate=classify, optimizer=torch.optim.Adam)
    yield (plan := hb.check(None, work, ASKED, too_big="shrink"))

    NeuralNetClassifier(
        model,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        batch_size=plan.batch_size,
        max_epochs=EPOCHS,
        train_split=predefined_split(validation),
        device=device,
    ).fit(training, training.tensors[1].numpy())
