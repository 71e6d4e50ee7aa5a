"""Whether memory stays flat once replay is full, over a run ten times the default length."""

from statistics import median
from typing import Any

from benchmarks.sweep import watch_quickstart


def measure(quick: bool) -> dict[str, Any]:
    env_steps, replay_size = (30_000, 2_000) if quick else (500_000, 20_000)
    # Fewer updates than the default, to save time. Rounds, evaluations and checkpoints are what could pile up.
    watched = watch_quickstart(
        f"env_steps={env_steps} hyperparameters.replay_size={replay_size} hyperparameters.updates_per_step=0.1 "
        f"pretrain_steps=200 evaluation.every={replay_size} evaluation.episodes=2 checkpoints.every_s=5"
    )
    # From a fifth of the way on, replay is full and every part has run at least once.
    settled = [pss for steps, pss in watched.memory if env_steps / 5 <= steps < env_steps]
    quarter = max(1, len(settled) // 4)
    early, late = median(settled[:quarter]), median(settled[-quarter:])
    return {
        "env_steps": watched.results["runs"][0]["env_steps"],
        "replay_size": replay_size,
        "exit_status": watched.exit_status,
        "wall_s": watched.wall_s,
        "early_pss_mb": early,
        "late_pss_mb": late,
        "growth_percent": 100 * (late / early - 1),
        "peak_pss_mb": max(pss for _, pss in watched.memory),
    }
