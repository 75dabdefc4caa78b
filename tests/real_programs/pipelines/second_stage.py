"""A second process fits a forest on what the first one learnt."""

import subprocess
import sys

import numpy as np

if "forest" in sys.argv:
    from sklearn.ensemble import RandomForestClassifier

    features = np.load("features.npy")
    forest = RandomForestClassifier(5)  # fault
    forest.fit(features, features[:, 0] > 0).predict_proba(features)
else:
    import torch

    torch.manual_seed(0)
    model, rows = torch.nn.Linear(4, 4), torch.randn(32, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(rows).square().mean().backward()
        optimizer.step()
    np.save("features.npy", model(rows).detach().numpy())
    subprocess.run([sys.executable, __file__, "forest"], check=True)
