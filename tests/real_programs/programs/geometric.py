"""PyTorch Geometric: message passing over batches of graphs, which are no ordinary containers."""

import torch
from fingerprint import show
from torch import nn
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = GCNConv(5, 8)
        self.attention = GATConv(8, 4, heads=2, dropout=0.1)
        self.head = nn.Linear(8, 2)

    def forward(self, graphs):
        nodes = self.convolution(graphs.x, graphs.edge_index).relu()
        nodes = self.attention(nodes, graphs.edge_index).relu()
        return self.head(global_mean_pool(nodes, graphs.batch))


def random_graph(nodes):
    return Data(x=torch.randn(nodes, 5), edge_index=torch.randint(nodes, (2, 3 * nodes)), y=torch.randint(2, (1,)))


seed_everything(0)
model = Network()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for graphs in DataLoader([random_graph(nodes) for nodes in range(4, 20)], batch_size=4, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(graphs), graphs.y).backward()
    optimizer.step()
show(*model.state_dict().values())
