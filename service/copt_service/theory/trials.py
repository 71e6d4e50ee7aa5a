"""Runs a sweep: one Tune trial and one MLflow run for each point, under a parent that gets the plots and slopes."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ray import tune

from copt_service.cluster import connect
from copt_service.output import claim_folder, file_safe, write_json
from copt_service.quiet_tune import run_quietly
from copt_service.theory.curves import curves_of, label
from copt_service.theory.plot import plot
from copt_service.theory.study import VERSION, run_point
from copt_service.theory.sweep import Sweep
from copt_service.tracking import Tracker

PARENT = "sweep"


def run_sweep(sweep: Sweep, out: Path | None = None) -> tuple[Path, dict[str, Any]]:
    """Run every point. Returns the output folder and its results.json, which a stopped sweep also leaves."""
    out = claim_folder(out, sweep.name)
    record = _Record(sweep, out)
    try:
        with connect():
            run_quietly(
                partial(run_point, sweep.studies),
                config={"point": tune.grid_search(list(range(len(sweep.studies))))},
                callbacks=[record],
                reuse_actors=True,  # most points take less time than starting a worker
            )
    finally:
        record.finish()
    return out, record.results


class _Record(tune.Callback):
    """Keeps results.json and MLflow up to date. A point's key in the tracker is its index."""

    def __init__(self, sweep: Sweep, out: Path) -> None:
        self.sweep, self.out, self.tracker = sweep, out, Tracker(out, sweep.name)
        self.points: list[dict[str, Any]] = [
            {"settings": point, "status": "pending", "result": None, "error": None} for point in sweep.points
        ]
        self.results: dict[str, Any] = {"version": VERSION, "name": sweep.name, "x": sweep.x, "points": self.points}
        shared = {name: value for name, value in sweep.studies[0].options().items() if name not in sweep.points[0]}
        self.tracker.start(PARENT, sweep.name, {"algorithm": sweep.studies[0].algorithm, "x": sweep.x, **shared})
        self._save()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        index = trial.config["point"]
        study, self.points[index]["status"] = self.sweep.studies[index], "running"
        params = {"algorithm": study.algorithm, **study.options()}
        self.tracker.start(str(index), label(self.sweep.points[index]), params, parent=PARENT)

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: dict, **info: Any) -> None:
        index, document = trial.config["point"], json.loads(result["document"])
        self.points[index]["result"] = document
        self.tracker.metrics(str(index), document["settings"]["iterations"], _metrics(document))
        self._end(index, "finished")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        # Not trial.get_error(), which looks in Tune's storage, where the file arrives only later.
        cause = Path(trial.error_file).read_text().strip().splitlines()[-1]
        self._end(trial.config["point"], "failed", cause)

    def finish(self) -> None:
        for index, point in enumerate(self.points):
            if point["status"] == "running":
                self._end(index, "stopped")
        curves = curves_of(self.points, self.sweep.x, self.sweep.y)
        self.results["curves"] = [asdict(curve) for curve in curves]
        slopes = {f"slope/{c.quantity}/{c.algorithm}/{file_safe(label(c.settings))}": c.slope for c in curves}
        self.tracker.metrics(PARENT, 0, slopes)
        self._save()
        try:
            for quantity in dict.fromkeys(curve.quantity for curve in curves):
                path = self.out / f"{quantity}.png"
                plot([curve for curve in curves if curve.quantity == quantity], self.sweep.x, path)
                self.tracker.artifact(PARENT, path)
            self.tracker.artifact(PARENT, self.out / "results.json")
            statuses = {point["status"] for point in self.points}
            status = "finished" if statuses == {"finished"} else "failed" if "failed" in statuses else "stopped"
            self.tracker.end(PARENT, status)
        finally:
            self.tracker.close()
            self._save()  # with the ids of the last runs

    def _end(self, index: int, status: str, error: str | None = None) -> None:
        self.points[index] |= {"status": status, "error": error}
        self.tracker.end(str(index), status, error)
        self._save()

    def _save(self) -> None:
        self.results |= {"tracking_uri": self.tracker.uri, "mlflow_run_id": self.tracker.run_id(PARENT)}
        self.results["link"] = self.tracker.link()
        for index, point in enumerate(self.points):
            point["mlflow_run_id"] = self.tracker.run_id(str(index))
        write_json(self.out / "results.json", self.results)


def _metrics(document: dict[str, Any]) -> dict[str, float | None]:
    """Such as `gap/copt` and `bound/gap/copt/Theorem-1`."""
    values = {f"{name}/{who}": document[name][who] for name, row in document["standard_error"].items() for who in row}
    for bound in document["bounds"]:
        path = "/".join(file_safe(bound[key]) for key in ("quantity", "algorithm", "name"))
        values[f"bound/{path}"] = bound["bound"]
    return values
