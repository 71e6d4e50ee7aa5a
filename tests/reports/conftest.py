import json

import pytest

from copt_service.reports.sources import RunResult


@pytest.fixture
def run():
    """Builds a finished run whose return climbs from 0 to `final` over 1,000 steps and two minutes."""

    def build(method="ail", seed=0, final=80.0, **changes):
        curve = [(0, 0), (500, final / 2), (1000, final)]
        fields = {"env": "task", "status": "finished", "env_steps": 1000, "budget": 1000, "expert_return": 100}
        fields |= {"curve": curve, "wall_curve": [0, 60, 120], "mean_return": final, "num_demos": 4, "demos_hash": "a"}
        return RunResult(method=method, seed=seed, **fields | changes)

    return build


@pytest.fixture
def folder(tmp_path):
    """Writes runs, as models or as plain entries, into a result folder."""

    def write(runs, name="experiment", **fields):
        entries = [run if isinstance(run, dict) else run.model_dump(mode="json") for run in runs]
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "results.json").write_text(json.dumps({"runs": entries, **fields}))
        return tmp_path / name

    return write
