"""The tabular guarantees. The paper's hold with probability 1 - δ; the pathwise ones hold on every run."""

import math

import numpy as np

from copt.exact.mdp import Mdp
from copt.exact.result import Bound, Values
from copt.exact.settings import Tabular


def paper_step_size(mdp: Mdp, settings: Tabular) -> float:
    """η = √(48·S·A·ln²(2e⁴HN²/δ) / (H²KN))."""
    horizon, states, actions = mdp.shape
    return (
        math.sqrt(48 * states * actions / (settings.iterations * settings.demos))
        * _log(2 * horizon, settings)
        / horizon
    )


def tabular_bounds(mdp: Mdp, settings: Tabular, eta: float, values: Values) -> list[Bound]:
    """Every bound beside what it bounds. No gap exceeds H, so a bound above H is vacuous."""
    H, S, A = mdp.shape
    N, K, delta = settings.demos, settings.iterations, settings.failure_probability
    first_error = {name: error / K for name, error in values["evaluation_error"].items()}
    demo_error = values["demo_error"]["demos"]

    def sampling_term(events: int) -> float:
        return 2 * H * math.sqrt(2 * S * A * math.log(events * H / delta) / N)

    policy_term = values["forward_kl"]["bc"] / (eta * K) + eta * H**3 / 2
    any_step = sampling_term(1) + policy_term
    paper_step = sampling_term(2) + 4 * math.sqrt(3 * S * A * H**4 / (K * N)) * _log(4 * H, settings)
    with np.errstate(over="ignore"):
        theorem = values["concentrability"]["bc"] * (48 * S * A * H**2 * _log(6 * S * A * H, settings) ** 2 / (K * N))
    # The proof takes Q¹ in [0, H], but log π^BC reaches -ln(N + A).
    repair = eta * H**3 * (math.log(N + A) ** 2 - 1) / (2 * K)
    oal = math.sqrt(S * A * H**2 / K) + math.sqrt(H**4 * math.log(A) / K)
    oal += math.sqrt(S * A * H**3 * math.log(1 / delta) / N)

    soft = {"temperature 1": mdp.temperature == 1}
    paper = soft | {"smoothing 1": settings.smoothing == 1}
    tuned = paper | {"step_size paper": settings.step_size == "paper"}
    rows: list[tuple] = [  # name, algorithm, bound on the gap, source, assumptions
        ("Pathwise", "policy-pretrained", first_error["policy-pretrained"] + demo_error + policy_term, "derived", {}),
        ("Proposition 1", "policy-pretrained", first_error["policy-pretrained"] + any_step, "read", paper),
        ("Proposition 1, paper's η", "policy-pretrained", first_error["policy-pretrained"] + paper_step, "read", tuned),
        ("Proposition 1, repaired", "copt", first_error["copt"] + any_step + repair, "derived", paper),
        ("Theorem 1", "copt", theorem + paper_step, "read", tuned),
        ("OAL's rate", "oal", oal, "order only", soft),
    ]
    if settings.control:
        rows.append(("Pathwise", "best-response", demo_error + policy_term, "derived", {}))
    return [
        *(
            Bound(name, algorithm, "gap", values["gap"][algorithm], bound, H, source, _unmet(assumptions))
            for name, algorithm, bound, source, assumptions in rows
        ),
        Bound("Theorem 1", "copt", "evaluation_error / K", first_error["copt"], theorem, H, "read", _unmet(paper)),
    ]


def _log(factor: int, settings: Tabular) -> float:
    """ln(factor·e⁴·N²/δ)."""
    return 4 + math.log(factor / settings.failure_probability) + 2 * math.log(settings.demos)


def _unmet(assumptions: dict[str, bool]) -> str | None:
    return ", ".join(name for name, met in assumptions.items() if not met) or None
