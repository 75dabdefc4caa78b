"""On a device too, recording changes no bit and equal runs are identical."""

import pytest
import torch
from pieces import Double, around, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import bisect_repro


def with_optimizer(**options):
    return lambda: train(lambda: around(nn.Dropout()), optimize=lambda *a, **k: torch.optim.AdamW(*a, **k, **options))


def with_a_scaler():
    torch.manual_seed(0)
    model = around(nn.LayerNorm(64)).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cuda", init_scale=2.0**19)
    for _ in range(6):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(torch.randn(8, 64).cuda()).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


def checkpointed(reentrant):
    def build():
        inner = nn.Sequential(nn.Linear(64, 64), nn.Dropout())
        model = around(lambda values: checkpoint(inner, values, use_reentrant=reentrant))
        model[1].inner = inner
        return model

    return lambda: train(build)


def in_inference_mode():
    torch.manual_seed(0)
    model = nn.Linear(64, 64).cuda()
    with torch.inference_mode():
        result = model(torch.randn(4, 9, 64).cuda()[:, -1:])
    model.weight.data[:4] += result[:, 0]
    return model


def with_convolutions():
    layers = nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(True), nn.Flatten()
    return train(lambda: nn.Sequential(*layers))


PROGRAMS = {
    "foreach": with_optimizer(foreach=True),
    "fused": with_optimizer(fused=True),
    "scaler": with_a_scaler,
    "reentrant": checkpointed(True),
    "checkpoint": checkpointed(False),
    "inference": in_inference_mode,
    "convolution": with_convolutions,
    "custom function": lambda: train(lambda: around(lambda values: Double.apply(values, None))),
    "product": lambda: train(lambda: around(lambda values: values.cumprod(1).tanh())),
}


def bits_after(program):
    weights = [each.detach().cpu().numpy().tobytes() for each in program().parameters()]
    return weights, torch.get_rng_state().numpy().tobytes()


@pytest.mark.parametrize("level", ["ops", "layers", "steps"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_recording_is_neutral(record, capfd, name, level):
    PROGRAMS[name]()  # the first convolution in the device thread rounds otherwise, with or without us
    plain, results = bits_after(PROGRAMS[name]), []
    paths = [record(lambda: results.append(bits_after(PROGRAMS[name])), level=level) for _ in range(2)]
    assert results == [plain, plain]
    assert bisect_repro.compare(*paths).verdict == "identical"
    assert "bisect-repro" not in capfd.readouterr().err
