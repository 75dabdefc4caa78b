"""Ensembles of which one begins with the members of the other, so that no tensor that they share differs."""

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import evidence, only_finding

ROWS = np.random.default_rng(0).normal(size=(40, 4))
ENSEMBLES = {
    "forest": lambda size: RandomForestClassifier(size, random_state=0),
    "in a pipeline": lambda size: make_pipeline(StandardScaler(), ExtraTreesClassifier(size, random_state=0)),
    "boosting": lambda size: HistGradientBoostingClassifier(max_iter=size, random_state=0),
}


@pytest.mark.parametrize("make", ENSEMBLES.values(), ids=ENSEMBLES)
def test_more_members_are_a_difference_of_config_though_nothing_is_predicted(contrast, make):
    report = contrast(lambda second: make(6 if second else 3).fit(ROWS, ROWS[:, 0] > 0))
    assert "is 3 in run A and 6 in run B" in evidence(only_finding(report, "config", 0))
