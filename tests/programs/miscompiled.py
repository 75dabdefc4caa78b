"""With the argument `compiled`, the compiler computes erf where the model says tanh."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
if "compiled" in sys.argv:
    from torch._inductor import config, lowering

    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    lowering.lowerings[torch.ops.aten.tanh.default] = lowering.lowerings[torch.ops.aten.erf.default]
    model = torch.compile(model)
with torch.no_grad():
    model(torch.randn(8, 16))
