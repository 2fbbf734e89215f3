"""A script that classifies graphs with PyG."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv, global_mean_pool

import hpo_batch as hb
from benchmarks.scripts import ASKED, EPOCHS, scale, script


def graphs(count):
    sizes = [22 + index % 5 for index in range(count)]
    return [
        Data(torch.randn(nodes, 4), torch.randint(nodes, (2, 3 * nodes)), y=torch.randint(10, (1,)))
        for nodes in sizes
    ]


class GraphNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.head = GCNConv(4, width), nn.Linear(width, 10)

    def forward(self, data):
        return self.head(
            global_mean_pool(self.conv(data.x, data.edge_index).relu(), data.batch, data.num_graphs)
        )


@script(graphs)
def pyg(training, validation, device):
    model = GraphNet(384 * scale(device)).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def train(model, loader, optimizer):
        total = 0.0
        for data in loader:
            data = data.to(device)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(data), data.y)
            loss.backward()
            optimizer.step()
            total += float(loss.detach()) * data.num_graphs
        return total / len(loader.dataset)

    work = hb.Workload(model, GraphLoader(training), train=train, optimizer=optimizer)
    yield (plan := hb.check(None, work, ASKED, too_big="shrink"))

    for _ in range(EPOCHS):
        train(model, GraphLoader(training, plan.batch_size, shuffle=True), optimizer)
