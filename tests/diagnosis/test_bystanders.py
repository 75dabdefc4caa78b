"""A seeded sample of every fixture's fault beside every difference that causes nothing."""

import random

import pytest
from bystanders import BYSTANDERS, MATRIX, assert_cause_is_unchanged

FOR_EACH_BYSTANDER = 1


def sample():
    chance = random.Random(0)
    for bystander in BYSTANDERS:
        yield from chance.sample([cell for cell in MATRIX if cell[1] == bystander], FOR_EACH_BYSTANDER)


@pytest.mark.parametrize(("fault", "bystander"), list(sample()))
def test_a_bystander_never_changes_the_cause(fault, bystander):
    assert assert_cause_is_unchanged(fault, bystander) in ("likely", "possible")
