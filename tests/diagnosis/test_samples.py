"""A batch that differs is followed into its loader."""

import sys

import numpy as np
import pytest
import torch
from support import evidence, mlp, only_finding, update
from torch.utils.data import DataLoader, Dataset, default_collate

pytestmark = pytest.mark.quick


class Scale:
    def __init__(self, factors):
        self.factors = factors

    def __call__(self, row, index):
        return row * self.factors.get(index, 1)


def load_row(index):
    return np.full(8, index + 1, np.float32)


class Rows(Dataset):
    def __init__(self, factors=None):
        self.scale = Scale(factors or {})

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.tanh(self.scale(load_row(index), index) / 20), index % 2


def train_on(loader):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, labels in loader:
        update(model, optimizer, inputs, labels)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_sample_its_index_and_its_transform_are_named(contrast, workers):
    report = contrast(lambda faulty: train_on(DataLoader(Rows({6: 2} if faulty else {}), 4, num_workers=workers)))
    finding = only_finding(report, "data", step=1)
    assert "position 2 of the batch, which is index 6" in evidence(finding)
    assert "in what Scale returns" in evidence(finding)
    assert "self.factors.get" in finding.origin[0].source


def test_the_collator_is_named_when_the_samples_agree(contrast):
    def train(faulty):
        def shift_rows(samples):
            inputs, labels = default_collate(samples)
            return inputs + faulty, labels

        train_on(DataLoader(Rows(), 4, num_workers=1, collate_fn=shift_rows))

    assert "The collator, shift_rows at" in evidence(only_finding(contrast(train), "data", step=0))


def test_other_indices_are_the_samplers_doing(contrast):
    report = contrast(lambda faulty: train_on(DataLoader(Rows(), 4, num_workers=1, sampler=[0, 1, 2 + 5 * faulty, 3])))
    assert "position 2 of the batch has index 2 in run A and 7 in run B" in evidence(only_finding(report, "data"))


def test_a_loader_keeps_its_collator_and_the_scripts_profiler(record):
    seen = []

    def train():
        sys.setprofile(lambda frame, *_: seen.append(frame.f_code.co_name))
        try:
            train_on(loader)
        finally:
            sys.setprofile(None)

    loader = DataLoader(Rows(), 4)
    record(train)
    assert seen.count("load_row") >= 24
    assert loader.collate_fn is default_collate
