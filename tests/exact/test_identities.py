"""What must hold on every tabular MDP."""

from dataclasses import replace
from itertools import product

import numpy as np
import scipy.optimize
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from copt.exact.mdp import Mdp, mirror_step, total
from copt.exact.settings import Tabular
from copt.exact.tabular import LEARNERS, behaviour_cloning, best_response, iterates, run_tabular


def close(actual, expected):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, np.shape(actual)), rtol=0, atol=1e-9)


@st.composite
def mdps(draw, longest=6):
    horizon, states, actions = draw(st.integers(1, longest)), draw(st.integers(1, 4)), draw(st.integers(2, 3))
    rng = draw(generators)
    steps = (horizon,) if draw(st.booleans()) else ()
    kernel = rng.dirichlet(np.full(states, draw(st.sampled_from([0.01, 0.3, 3]))), (*steps, states, actions))
    start = rng.dirichlet(np.ones(states)) if draw(st.booleans()) else np.eye(states)[0]
    return Mdp(kernel, rng.random((*steps, states, actions)), start, horizon, draw(st.sampled_from([0.05, 1, 2])))


generators = st.integers(0, 2**32).map(np.random.default_rng)
settings = st.builds(
    Tabular,
    demos=st.integers(1, 300),
    iterations=st.integers(1, 12),
    draws=st.integers(1, 4),
    seed=st.integers(0, 100),
    step_size=st.sampled_from(["standard", "paper", 0.01, 3.0]),
    smoothing=st.sampled_from([0.01, 1.0]),
    control=st.just(True),
)


def policies(mdp, rng, *stack):
    return rng.dirichlet(np.ones(mdp.shape[-1]), (*stack, *mdp.shape[:2]))


def value(mdp, policy, reward):
    return (policy * mdp.q_values(policy, reward))[..., 0, :, :].sum(-1) @ mdp.start


def shaped(mdp, potential):
    following = np.append(potential[1:], np.zeros_like(potential[:1]), axis=0)
    return mdp.reward - potential[..., None] + np.einsum("hsat,ht->hsa", mdp.kernel, following)


@given(mdps(), generators, st.integers(1, 6))
def test_occupancies_sum_to_one_and_give_the_backward_value(mdp, rng, stack):
    policy = policies(mdp, rng, stack)
    close(mdp.occupancy(policy).sum((-2, -1)), 1)
    close(mdp.value(policy), value(mdp, policy, mdp.reward))


@given(mdps(longest=3), generators)
def test_occupancy_is_the_sum_over_every_trajectory(mdp, rng):
    policy, expected = policies(mdp, rng), np.zeros(mdp.shape)
    for path in product(np.ndindex(mdp.shape[1:]), repeat=mdp.horizon):
        chance = mdp.start[path[0][0]] * np.prod([policy[h][pair] for h, pair in enumerate(path)])
        chance *= np.prod([mdp.kernel[h][path[h]][path[h + 1][0]] for h in range(mdp.horizon - 1)])
        for h, pair in enumerate(path):
            expected[h][pair] += chance
    close(mdp.occupancy(policy), expected)


@given(mdps(), generators)
def test_shaping_shifts_values_and_leaves_the_mirror_step(mdp, rng):
    policy, potential = policies(mdp, rng), rng.normal(size=mdp.shape[:2])
    q, shaped_q = mdp.q_values(policy, mdp.reward), mdp.q_values(policy, shaped(mdp, potential))
    close(value(mdp, policy, shaped(mdp, potential)), mdp.value(policy) - mdp.start @ potential[0])
    close(shaped_q, q - potential[..., None])
    close(mirror_step(np.log(policy), shaped_q, 0.7), mirror_step(np.log(policy), q, 0.7))


@given(mdps())
def test_the_log_expert_is_the_reward_shaped_by_the_soft_value(mdp):
    soft_value = mdp.temperature * scipy.special.logsumexp(mdp.soft_q / mdp.temperature, axis=-1)
    close(mdp.temperature * mdp.log_expert, shaped(mdp, soft_value))


@given(mdps(), settings)
def test_co_pretraining_has_the_two_kl_divergences_as_its_evaluation_error(mdp, settings):
    values = run_tabular(mdp, settings).values
    forward, reverse = values["forward_kl"]["bc"], values["reverse_kl"]["bc"]
    close(values["evaluation_error"]["copt"], mdp.temperature * (forward + reverse))
    assert min(forward.min(), reverse.min()) >= -1e-9
    assert 1 - 1e-9 <= values["concentrability"]["bc"].min() <= values["concentrability"]["bc"].max() < np.inf


@given(mdps(), generators)
def test_co_pretraining_from_the_expert_evaluates_every_policy_without_error(mdp, rng):
    expert = mdp.expert[None]
    first = next(iterates(mdp, Tabular(), ["copt"], mdp.expert_occupancy[None], expert, rng.random(expert.shape)))
    for occupancy in (first.occupancy, mdp.occupancy(policies(mdp, rng))):
        close(total((mdp.expert_occupancy - occupancy) * (mdp.reward - first.reward)), 0)


@given(mdps(), generators)
def test_the_best_response_attains_half_the_l1_distance_and_no_reward_does_better(mdp, rng):
    demos, occupancy = mdp.sample_demos(7, 1, rng)[0] / 7, mdp.occupancy(policies(mdp, rng))
    attained = total((demos - occupancy) * best_response(demos, occupancy))
    close(attained, np.abs(demos - occupancy).sum() / 2)
    assert attained >= -scipy.optimize.linprog((occupancy - demos).ravel(), bounds=(0, 1)).fun - 1e-9


@given(mdps(), settings)
def test_one_iteration_returns_bc(mdp, settings):
    values = run_tabular(mdp, replace(settings, iterations=1)).values
    for quantity, name in product(("gap", "worst_case_gap"), ("policy-pretrained", "copt")):
        close(values[quantity][name], values[quantity]["bc"])


@given(mdps(), settings)
def test_the_pathwise_bounds_hold_on_every_run(mdp, settings):
    result = run_tabular(mdp, settings)
    pathwise = [bound for bound in result.bounds if bound.name == "Pathwise"]
    assert [bound.algorithm for bound in pathwise] == ["policy-pretrained", "best-response"]
    assert all((bound.measured <= bound.bound + 1e-9).all() for bound in pathwise)
    assert all(
        (gap <= result.values["worst_case_gap"][name] + 1e-9).all() for name, gap in result.values["gap"].items()
    )


@given(mdps(), settings, st.sampled_from(LEARNERS))
def test_the_stack_equals_each_algorithm_written_out_alone(mdp, settings, name):
    settings = replace(settings, draws=1, step_size=0.4)
    (horizon, states, actions), steps = mdp.shape, settings.iterations
    rng = np.random.default_rng(settings.seed)
    counts = mdp.sample_demos(settings.demos, 1, rng)[0]
    demos, policy, reward = (
        counts / settings.demos,
        behaviour_cloning(counts, settings.smoothing),
        rng.random(mdp.shape),
    )
    eta = np.sqrt(2 * np.log(actions) / (horizon**2 * steps)) if name == "oal" else 0.4
    if name == "oal":
        policy = mdp.uniform
    elif name == "copt":
        reward = mdp.temperature * np.log(policy)
    elif name == "best-response":
        reward = 1.0 * (demos > mdp.occupancy(policy) + 1e-12)
    true_leads, own_leads = [], []
    for _ in range(steps):
        true_leads.append(value(mdp, mdp.expert, mdp.reward) - value(mdp, policy, mdp.reward))
        own_leads.append(value(mdp, mdp.expert, reward) - value(mdp, policy, reward))
        before = mdp.occupancy(policy)
        policy = policy * np.exp(eta * mdp.q_values(policy, reward))
        policy /= policy.sum(-1, keepdims=True)
        ascent = np.clip(reward + np.sqrt(states * actions / (2 * steps)) * (demos - before), 0, 1)
        reward = ascent if name == "oal" else 1.0 * (demos > mdp.occupancy(policy) + 1e-12)

    values = run_tabular(mdp, settings).values
    close(values["gap"][name], np.mean(true_leads))
    close(values["last_gap"][name], true_leads[-1])
    close(values["policy_error"][name], np.mean(own_leads))
    close(values["reward_error"][name], np.mean(true_leads) - np.mean(own_leads))
    close(values["evaluation_error"][name], true_leads[0] - own_leads[0])
