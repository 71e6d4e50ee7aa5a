"""Against what release 0.1.0 computed and stored."""

import json

import pytest
from fixed_rounds import ANSWERS, summary, trained

UPDATES = json.loads(ANSWERS.read_text())


@pytest.mark.parametrize("case", UPDATES)
def test_updates_on_flat_observations_are_the_releases(case):
    assert summary(trained(case)) == pytest.approx(UPDATES[case], abs=2e-3)
