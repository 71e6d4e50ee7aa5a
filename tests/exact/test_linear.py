from dataclasses import replace

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

from copt.exact import benchmarks, linear
from copt.exact.linear_mdp import LinearMdp
from copt.exact.mdp import total
from copt.exact.ogapi import OptimisticCritic, run_ogapi
from copt.exact.pgapi import PessimisticCritic, onto_simplex, run_pgapi
from copt.exact.settings import Ogapi, Pgapi

sizes = {"horizon": st.integers(1, 5), "states": st.integers(2, 4), "actions": st.integers(2, 3)}
mdps = st.one_of(
    st.builds(benchmarks.linear_mixture, instance=st.integers(0, 1000), **sizes),
    st.builds(benchmarks.random, instance=st.integers(0, 1000), **sizes).map(LinearMdp.of),
    st.builds(benchmarks.lock, horizon=st.integers(2, 4), instance=st.integers(0, 1000)),
)
generators = st.integers(0, 2**32).map(np.random.default_rng)


def close(actual, expected, atol=1e-9):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


def policy_and_mu(mdp, rng):
    """Two draws of a policy, and of a μ inside the ball."""
    mu = rng.normal(size=(2, mdp.horizon, mdp.reward_features.shape[-1]))
    mu *= mdp.radius * rng.random((2, mdp.horizon, 1)) / np.linalg.norm(mu, axis=-1, keepdims=True)
    return rng.dirichlet(np.ones(mdp.shape[-1]), (2, *mdp.shape[:2])), mu


def fitted(mdp, rng, **options):
    settings = Pgapi(**options)
    return PessimisticCritic.fit(mdp, settings, mdp.sample_moves(mdp.uniform, settings.data, 2, rng))


def pessimistic_value(critic, policy, mu):
    return (policy * critic(policy, mu)[0])[:, 0].sum(-1) @ critic.mdp.start


def gap(run, mdp, settings):
    return next(iter(run(mdp, settings).values["gap"].values()))


@given(mdps, generators)
def test_the_optimality_gap_is_the_experts_lead_under_the_worst_reward_in_the_ball(mdp, rng):
    policy, mu = policy_and_mu(mdp, rng)
    difference = mdp.expert_occupancy - mdp.occupancy(policy)
    features = np.einsum("nhsa,sam->nhm", difference, mdp.reward_features)
    worst = mdp.radius * features / (np.linalg.norm(features, axis=-1, keepdims=True) + 1e-30)
    optimality_gap = mdp.optimality_gap(mdp.occupancy(policy))
    close(optimality_gap, total(difference * mdp.reward_of(worst)))
    assert (total(difference * mdp.reward_of(mu)) <= optimality_gap + 1e-9).all()


@given(mdps, generators)
def test_ogapi_keeps_mu_in_the_ball_and_its_confidence_only_grows(mdp, rng):
    settings = Ogapi(iterations=15)
    critic, x = OptimisticCritic(mdp, settings, 2, rng), rng.normal(size=(5, mdp.dimension))
    far_demos = 3 * rng.normal(size=(2, mdp.horizon, mdp.reward_features.shape[-1]))  # so that the projection acts
    widths = np.inf
    for _, mu in linear.iterates(mdp, settings, far_demos, critic):
        assert np.linalg.norm(mu, axis=-1).max() <= mdp.radius + 1e-9
        assert np.linalg.eigvalsh(critic.inverse_gram).min() > 0
        widths, before = linear.widths(x, critic.inverse_gram), widths
        assert (widths <= before + 1e-9).all()


@given(mdps, generators)
def test_ogapi_with_the_true_weights_and_no_bonus_gives_the_exact_q(mdp, rng):
    critic, (policy, mu) = OptimisticCritic(mdp, Ogapi(bonus=0), 2, rng), policy_and_mu(mdp, rng)
    critic.targets[:] = mdp.weights  # Λ = I, so θ̂ = z
    close(critic.evaluate(policy, mu)[0], mdp.q_values(policy, mdp.reward_of(mu)))


@given(mdps, st.integers(0, 100))
def test_ogapi_equals_ridge_regression_written_out(mdp, seed):
    settings, (horizon, states, _), d = Ogapi(iterations=6, bonus=0.2, ridge=0.5), mdp.shape, mdp.dimension
    critic, episodes = OptimisticCritic(mdp, settings, 1, np.random.default_rng(seed)), np.random.default_rng(seed)
    kappa = 0.2 * np.sqrt(d * np.log(horizon * d * 6 / 0.1))
    gram, z = np.tile(0.5 * np.eye(d), (horizon, 1, 1)), np.zeros((horizon, d))
    for k in range(6):
        policy, mu = (array[:1] for array in policy_and_mu(mdp, np.random.default_rng(k)))
        q, features = critic(policy, mu)
        steps = [np.argwhere(moves[0])[0] for moves in mdp.sample_moves(policy, 1, 1, episodes)]
        value = np.zeros(states)
        for h, (state, action, next_state) in reversed(list(enumerate(steps))):
            x, limit = np.einsum("satd,t->sad", mdp.features, value), (horizon - h) * mdp.radius
            width = np.sqrt(np.einsum("sad,de,sae->sa", x, np.linalg.inv(gram[h]), x))
            expected = mdp.reward_features @ mu[0, h] + x @ np.linalg.solve(gram[h], z[h])
            expected = np.clip(expected + horizon * mdp.radius * np.minimum(1, kappa * width), -limit, limit)
            close(q[0, h], expected, atol=1e-8)
            close(features[0, h], mdp.reward_features[state, action])
            gram[h] += np.outer(x[state, action], x[state, action])
            z[h] += x[state, action] * value[next_state]
            value = (policy[0, h] * expected).sum(-1)


@given(mdps, generators, st.sampled_from([0, 0.02, 0.3]))
def test_pgapis_gradient_matches_finite_differences(mdp, rng, bonus):
    critic, (policy, mu) = fitted(mdp, rng, data=30, bonus=bonus), policy_and_mu(mdp, rng)
    step = 1e-6 * rng.normal(size=mu.shape)
    change = pessimistic_value(critic, policy, mu + step) - pessimistic_value(critic, policy, mu - step)
    close(change / 2e-6, (critic(policy, mu)[1] * step).sum((1, 2)) / 1e-6, atol=1e-6)


@given(mdps, generators)
def test_pgapi_never_overestimates_with_a_valid_penalty(mdp, rng):
    critic, (policy, mu) = fitted(mdp, rng, data=2000, bonus=0), policy_and_mu(mdp, rng)
    least_valid = mdp.horizon * mdp.radius * np.abs(critic.kernel - mdp.kernel).sum(-1)
    critic = replace(critic, penalty=least_valid)
    assert critic.valid().all()
    assert not replace(critic, penalty=0.9 * least_valid - 1e-9).valid().any()
    assert (pessimistic_value(critic, policy, mu) <= total(mdp.occupancy(policy) * mdp.reward_of(mu)) + 1e-9).all()


@given(mdps, generators)
def test_pgapi_with_the_true_kernel_and_no_penalty_gives_exact_features(mdp, rng):
    policy, mu = policy_and_mu(mdp, rng)
    q, gradient = PessimisticCritic(mdp, np.stack([mdp.kernel] * 2), np.zeros(policy.shape))(policy, mu)
    close(q, mdp.q_values(policy, mdp.reward_of(mu)))
    close(gradient, mdp.mean_features(mdp.occupancy(policy)))


def test_pgapis_fit_with_one_hot_features_is_counting():
    mdp, settings = LinearMdp.of(benchmarks.random(horizon=2, states=3, actions=2)), Pgapi(data=40)
    counts = np.stack(list(mdp.sample_moves(mdp.uniform, 40, 1, np.random.default_rng(0))))
    critic, visits = PessimisticCritic.fit(mdp, settings, counts), counts[:, 0].sum(-1)
    close(critic.kernel[0], (counts[:, 0] + 1 / 3) / (visits[..., None] + 1))
    kappa = 0.1 * np.sqrt(18 * np.log(2 * 18 * 40 / 0.1))
    close(critic.penalty[0], 2 * np.sqrt(6) * 3 * np.minimum(1, kappa / np.sqrt(visits + 1)))


@given(generators, st.integers(1, 6))
def test_the_simplex_projection_agrees_with_a_solver(rng, size):
    point = rng.normal(size=size)
    nearest = scipy.optimize.minimize(
        lambda p: ((p - point) ** 2).sum(),
        np.full(size, 1 / size),
        bounds=[(0, 1)] * size,
        constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
        tol=1e-12,
    )
    close(onto_simplex(point), nearest.x, atol=1e-5)


@pytest.mark.parametrize(("run", "kind"), [(run_ogapi, Ogapi), (run_pgapi, Pgapi)])
def test_the_gap_falls_with_iterations_to_a_floor_that_falls_with_demonstrations(run, kind):
    mdp = benchmarks.linear_mixture()
    many, few = (
        [gap(run, mdp, kind(demos=demos, iterations=steps)).mean() for steps in (100, 750, 3000)]
        for demos in (1000, 10)
    )
    assert many[0] > 2 * many[1] > 3 * many[2]  # close to 1/√K
    assert few[0] > few[1] and few[2] > 0.85 * few[1]  # the floor
    assert few[2] > 3 * many[2]


def test_pessimism_avoids_the_shortcut_that_the_data_never_tried():
    mdp = benchmarks.shortcut()
    trusting, wary = (gap(run_pgapi, mdp, Pgapi(bonus=bonus)) for bonus in (0, 0.1))
    assert 3 * wary.max() < trusting.min()
    assert gap(run_pgapi, mdp, Pgapi(bonus=0, behaviour="uniform")).max() < trusting.min() / 2


def test_optimism_opens_the_lock():
    timid, bold = (gap(run_ogapi, benchmarks.lock(), Ogapi(bonus=bonus, draws=5)) for bonus in (0, 0.03))
    assert timid.min() > 0.9 and bold.max() < 0.15


def test_regret_is_the_gap_times_the_iterations_and_one_iteration_is_uniform():
    mdp = benchmarks.linear_mixture()
    once, longer = (run_ogapi(mdp, Ogapi(iterations=steps, draws=2)).summary() for steps in (1, 20))
    assert once["gap"]["ogapi"] == pytest.approx(once["constants"]["uniform_gap"])
    assert longer["regret"]["ogapi"] == pytest.approx(20 * longer["gap"]["ogapi"])
    assert longer["bounds"][0]["vacuous"]
