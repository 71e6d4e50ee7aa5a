"""When a run has no score, because its return cannot be compared with the demonstrations'."""

from typing import Any

from copt.scores import LENGTH_TOLERANCE


def unlike_lengths(recorded: float, played: float) -> str:
    return f"episodes last {played:,.0f} steps and the recordings {recorded:,.0f}, so their returns cannot be compared"


def why_no_score(run: dict[str, Any]) -> str | None:
    """Why the score of this entry of results.json would mislead, or None if it would not.

    A policy that falls over early, or is slow to reach a goal that ends the episode, has earned its return. One whose
    episodes simply go on after the point where the recordings were stopped has not.
    """
    recorded, limit = run["expert_steps"], run["episode_limit"]
    if not (run["expert_return"] and recorded and limit):
        return None
    if recorded > LENGTH_TOLERANCE * limit:
        return unlike_lengths(recorded, limit)
    played = [steps for _, steps in run["metrics"].get("eval/episode_steps", [])]
    if max(played, default=0) <= LENGTH_TOLERANCE * recorded:
        return None
    # Recorders often flag success as a termination, though the environment itself goes on to its time limit.
    env_ends_episodes = run["success_rate"] is None or min(played) < max(played)
    return None if run["expert_ended"] and env_ends_episodes else unlike_lengths(recorded, max(played))
