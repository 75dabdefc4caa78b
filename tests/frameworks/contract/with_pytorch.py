"""The contract's program in PyTorch. tests/frameworks/test_contract.py says what each fault must do."""

import hashlib
import sys

import torch
from torch import nn

fault = sys.argv[1]
device = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.hidden, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 2)
        self.norm, self.dropout = nn.BatchNorm1d(16, affine=False), nn.Dropout(0.2)

    def forward(self, inputs):
        features = self.first(inputs)
        return self.head(self.dropout(self.hidden(self.norm(features) + self.norm.running_mean).relu()))


torch.manual_seed(0)
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    inputs = torch.randn(12, 8, generator=torch.Generator().manual_seed(step)).numpy()
    if step == 2 and fault == "layer":
        model.hidden.register_forward_hook(lambda module, given, output: output * 1.001)
    if step == 2 and fault == "rng":
        torch.rand(1, device=device)
    if step == 2 and fault == "data":
        inputs = inputs[::-1]
    if step == 2 and fault == "state":
        model.norm(torch.ones(4, 16, device=device))
    optimizer.zero_grad()
    model(torch.tensor(inputs.tolist()).to(device)).square().mean().backward()
    optimizer.step()
print("result", hashlib.sha256(b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())).hexdigest())
