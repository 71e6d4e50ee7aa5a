"""Updates and steps a second for every method, their share of the matrix-product peak, and an outside yardstick."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from benchmarks.products import ProductCounter, peak_gflops
from benchmarks.workload import DEVICE, plan_for, rate
from copt.core.kernels import can_compile
from copt.core.schedule import Schedule
from copt.envs import make_env
from copt.methods import build_method, names
from copt.training.collector import Collector
from copt.training.plan import Plan, rows_of
from copt.training.workers import Worker
from copt_service.bench import WALKER, random_demos

ROUND = 100
"""Updates in one call, as in training. Threads and a GPU overlap work only within a call."""
PLAIN_SAC: dict[str, Any] = {"critics": 2, "batch_size": 256, "learn_alpha": True, "orthogonal": False}
"""With these, `sqil-paper` takes exactly the steps of Stable-Baselines3's SAC, on networks of the same sizes."""


def _best_rate(update: Callable[[], int], seconds: float) -> float:
    """The best of several timings, as the peak is."""
    return max(rate(update, seconds / 4) for _ in range(4))


def update_figures(plan: Plan, seconds: float) -> dict[str, float]:
    """`steps_per_s` is for one process that samples and learns in turn."""
    plain, agent = plan.agent(DEVICE), plan.agent(DEVICE)
    plain.compile = plain.capture = False
    for each in (plain, agent):
        each.replay.add(rows_of(random_demos(plan.spec.id)))
        each.update(1)
    with ProductCounter() as counter:
        plain.update(1)
    blocks = max(1, ROUND // agent.period) if agent.compile or agent.capture else 1

    def update() -> int:
        agent.update(blocks)
        agent.clock.item()
        return blocks * agent.period

    worker, method, weights = Worker(), agent.method, agent.weights("policy", "scaling")
    worker.configure(plan.rollout_setup(weights["scaling"]), None)
    collector = Collector(plan, worker)
    steps = rate(
        lambda: len(collector.start(weights["policy"], [0], 0, method.round_steps, for_reward=False).result().obs),
        seconds / 4,
    )
    updates = _best_rate(update, seconds)
    flops = counter.flops / agent.period
    ratio = Schedule(method).updates(10**9) / 10**9
    return {
        "updates_per_s": updates,
        "steps_per_s": 1 / (ratio / updates + 1 / steps),
        "mflop_per_update": flops / 1e6,
    }


def against_stable_baselines(seconds: float, compile: bool) -> dict[str, Any]:
    if not find_spec("stable_baselines3"):
        return {"not_run": "install the `bench` extra"}
    from stable_baselines3 import SAC
    from stable_baselines3.common.logger import Logger

    model = SAC("MlpPolicy", make_env(WALKER), buffer_size=10_000, learning_starts=10_000, device=DEVICE, seed=0)
    model.set_logger(Logger(None, []))
    model.learn(1000)

    def update() -> int:
        model.train(gradient_steps=10, batch_size=256)
        return 10

    theirs = _best_rate(update, seconds)
    figures = {"stable_baselines3_updates_per_s": theirs}
    for label in ("ours", "ours_compiled")[: 1 + compile]:
        ours = update_figures(plan_for("sqil-paper", compile=label != "ours", **PLAIN_SAC), seconds)
        figures |= {f"{label}_updates_per_s": ours["updates_per_s"], f"{label}_ratio": ours["updates_per_s"] / theirs}
    return figures


def measure(quick: bool) -> dict[str, Any]:
    seconds, peak = 0.5 if quick else 2.0, 0.0
    compile = not quick and can_compile(DEVICE)
    plans = {name: plan_for(name) for name in names() if build_method(name).interacts}
    plans["copt-ail, full size"] = plan_for("copt-ail", size="full")
    if not quick:
        plans["copt-ail, width 1024"] = plan_for("copt-ail", size="full", width=1024)
        for task in ("quadruped-walk", "humanoid-walk"):
            plans[f"copt-ail, full size, {task}"] = plan_for("copt-ail", f"dm_control/{task}", size="full")
    if compile:
        for size in ("small", "full"):
            plans[f"copt-ail, {size} size, compiled"] = plan_for("copt-ail", compile=True, size=size)
        plans["copt-ail-paper, compiled"] = plan_for("copt-ail-paper", compile=True)
    methods = {}
    for index, (label, plan) in enumerate(plans.items()):
        methods[label] = update_figures(plan, seconds)
        if index % 4 == 0:  # a peak taken in one busy moment would flatter every share
            peak = max(peak, peak_gflops(DEVICE))
    for figures in methods.values():
        figures["share_of_peak"] = figures["updates_per_s"] * figures["mflop_per_update"] / 1e3 / peak
    return {"peak_gflops": peak, "methods": methods, "plain_sac": against_stable_baselines(2 * seconds, compile)}
