"""Keeps each run's curves in MLflow equal to those in results.json.

A run that restarts from a checkpoint passes some steps twice, and in an environment that ignores its seed it gets
other values there. MLflow can neither change nor remove a logged value, so such a run is logged anew, as another
MLflow run, and the old one is deleted.
"""

from collections import defaultdict
from pathlib import Path

from copt_service.results import RunEntry, score_of
from copt_service.tracking.journal import Journal

Points = dict[int, dict[str, float]]
_NOT_COMPARED = ("time/wall_s", "eval/score")
"""A repeated step takes another time, and a score may be withdrawn once longer episodes have been seen."""


def points_of(run: RunEntry) -> Points:
    """The run's metrics under MLflow's names, by environment step."""
    points: Points = defaultdict(dict)
    curves = {
        "eval/success_rate": run["success_curve"],
        "eval/return": run["curve"],
        "eval/score": [(step, score_of(run, value)) for step, value in run["curve"]],
        "time/wall_s": [(step, seconds) for (step, _), seconds in zip(run["curve"], run["wall_curve"], strict=True)],
    }
    for name, curve in (curves | run["metrics"]).items():
        for step, value in curve:
            if value is not None:
                points[step][name] = value
    return dict(points)


class SentCurves:
    """What has been queued for MLflow from the folder `out`, by this command and by earlier ones."""

    def __init__(self, out: Path) -> None:
        self._keys: dict[str, str] = {}
        self._points: dict[str, Points] = defaultdict(dict)
        for event, _ in Journal(out).read(0):
            if event.get("kind") == "start":
                self._keys[event["key"].partition("#")[0]] = event["key"]
            elif event.get("kind") == "metrics":
                self._points[event["key"]].setdefault(event["step"], event["values"])

    def key(self, name: str) -> str:
        """The tracker's key for the run `name`: that name, or `NAME#2` once it has been logged anew."""
        return self._keys.get(name, name)

    def contradict(self, name: str, points: Points, *, final: bool) -> bool:
        """Whether MLflow holds values that the run has since replaced, or, if it is `final`, no longer has."""
        for step, sent in self._points[self.key(name)].items():
            if step not in points:
                if final:
                    return True
            elif any(key not in _NOT_COMPARED and points[step].get(key) != value for key, value in sent.items()):
                return True
        return False

    def start_anew(self, name: str) -> None:
        """Give the run its next key, under which nothing has been sent."""
        self._points.pop(old := self.key(name), None)
        self._keys[name] = f"{name}#{int(old.partition('#')[2] or 1) + 1}"

    def take_unsent(self, name: str, points: Points) -> Points:
        """Those of `points` that have not been sent. From now on they count as sent."""
        sent = self._points[self.key(name)]
        unsent = {step: values for step, values in sorted(points.items()) if step not in sent}
        sent.update(unsent)
        return unsent
