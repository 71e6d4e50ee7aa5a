"""What each method's objective implies, against closed forms and hand computations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special, stats
from toy_tasks import demonstrations, finish, slide, tiny, tiny_plan

from copt.core.batch import Batch
from copt.core.distributions import NoisyMode
from copt.core.draws import Draws
from copt.core.replay import ROLLOUTS
from copt.core.steps import Context
from copt.local import trainer_for
from copt.methods.ppil import logistic_bellman
from copt.training.plan import rows_of


class Bench:
    """A pretrained agent whose replay holds a little of everything."""

    def __init__(self, name, spec=None, **settings):
        self.plan = tiny_plan([tiny(name, **settings)], spec=spec, env_steps=80)
        self.agent = finish(trainer_for(self.plan)).learner
        self.method, self.nets = self.agent.method, self.agent.nets

    def ctx(self, updates=0):
        pool = torch.rand(1, 100_000, generator=torch.Generator().manual_seed(0))
        return Context(self.nets, self.agent.replay, Draws(pool), torch.tensor(updates))

    def batch(self, updates=0):
        with torch.no_grad():
            return self.method.draw(self.ctx(updates), 1)


def pretrained(name, **settings):
    plan = tiny_plan([tiny(name, **settings)])
    agent = plan.agent(torch.device("cpu"))
    while not agent.pretrain().pretrained:
        pass
    return agent, agent.replay[agent.replay.demo_index()]


def truncated_log_density(policy, action):
    mean, std = policy.mode.detach().double().numpy(), policy.log_std.detach().double().exp().numpy()
    return stats.truncnorm.logpdf(action.numpy(), (-1 - mean) / std, (1 - mean) / std, mean, std).sum(-1)


def test_at_step_zero_the_papers_reward_is_log_pi_bc_over_m():
    agent, batch = pretrained("copt-ail-paper")
    spaces = replace(agent.nets.architecture.spaces, low=(0.0,) * 3, high=(1.0,) * 3)
    wide = agent.method.build(agent.method.architecture(spaces), [0])
    agent.method.after_cloning(wide)
    for nets, action in ((agent.nets, batch.action), (wide, batch.action.expand(-1, -1, 3))):
        reward = agent.method.reward(nets, batch._replace(action=action)).detach()
        expected = truncated_log_density(nets.policy(batch.obs), action) / action.shape[-1]
        np.testing.assert_allclose(reward, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "policy", "reward"), [("copt-ail", 1, 1), ("policy-pretrained-ail", 1, 0), ("ail", 0, 0)]
)
def test_pretraining_moves_just_the_networks_it_should(name, policy, reward):
    agent, _ = pretrained(name)
    fresh = agent.method.build(agent.nets.architecture, [0])
    for network, moved in (("policy", policy), ("density", reward), ("critic", 0), ("discriminator", 0)):
        before, after = (getattr(nets, network).layers[0].weight for nets in (fresh, agent.nets))
        assert before.equal(after) != bool(moved), network


@pytest.mark.parametrize(
    ("name", "settings"),
    [("copt-ail-paper", {}), ("bc", {}), ("bc", {"loss": "likelihood"}), ("bc", {"loss": "squared-error"})],
)
def test_cloning_losses_by_hand(name, settings):
    agent, batch = pretrained(name, **settings)
    batch = batch._replace(action=0.9 * batch.action)
    policy = agent.nets.policy(batch.obs)
    likelihood = -truncated_log_density(policy, batch.action).mean()
    error = (policy.mode - batch.action).square().mean().item()
    atanh = np.mean((policy.logits.detach().numpy() - np.arctanh(batch.action.numpy())) ** 2)
    expected = {"both": 1e-3 * likelihood + error, "likelihood": likelihood, "squared-error": error}
    ours = agent.method.cloning_loss(Context(agent.nets, agent.replay, None, None), batch).item()
    assert ours == pytest.approx(expected.get(getattr(agent.method, "loss", None), likelihood + 0.1 * atanh), rel=1e-4)


def test_with_fixed_noise_the_likelihood_gradient_is_a_multiple_of_the_squared_errors():
    logits, action = torch.randn(2, 7, 3, generator=torch.Generator().manual_seed(0))
    logits.requires_grad_()
    likelihood = torch.autograd.grad(-NoisyMode(logits, torch.tensor(0.5)).log_prob(action).mean(), logits)[0]
    squared = torch.autograd.grad((logits.tanh() - action).square().mean(), logits)[0]
    torch.testing.assert_close(likelihood, 3 / (2 * 0.5**2) * squared)


@pytest.mark.parametrize("pessimism", [0.5, 1.0])
def test_soft_actor_critic_losses_by_hand(pessimism):
    bench = Bench("copt-ail", slide(), pessimism=pessimism, alpha=0.2, bc_weight=2, saturation_weight=0.3)
    nets, batch = bench.nets, bench.batch()

    def soft_value(critic, obs):
        policy = nets.policy(obs)
        action = policy.sample(bench.ctx().rng.uniform(16, 1))
        q = critic(obs, action).detach().numpy()[0]
        return (1 - pessimism) * q.mean(0) + pessimism * q.min(0) - 0.2 * truncated_log_density(policy, action.detach())

    target = batch.reward.numpy() + batch.discount.numpy() * soft_value(nets.target, batch.next_obs)
    errors = nets.critic(batch.obs, batch.action).detach().numpy()[0] - target
    assert bench.method.critic_loss(bench.ctx(), batch).item() == pytest.approx((errors**2).mean(1).sum(), rel=1e-3)
    policy = nets.policy(batch.obs)
    extras = 2 * (policy.mode - batch.action)[batch.expert > 0].square().mean() + 0.3 * policy.logits.square().mean()
    expected = extras.item() - soft_value(nets.critic, batch.obs).mean()
    assert bench.method.actor_loss(bench.ctx(), batch).item() == pytest.approx(expected, rel=1e-3)


def test_discrete_iq_learn_without_its_penalty_is_cloning():
    settings = {"value_term": "value_expert", "residual_weight": 0, "alpha": 0.3, "absorbing": False}
    bench = Bench("iq-learn-offline", slide(discrete=True), **settings)
    batch = bench.batch()
    log_pi = special.log_softmax(bench.nets.critic(batch.obs).logits.detach().numpy() / 0.3, -1)
    cross_entropy = -(log_pi * batch.action.numpy()).sum(-1).mean()
    assert bench.method.critic_loss(bench.ctx(), batch).item() == pytest.approx(0.3 * cross_entropy, rel=1e-4)
    np.testing.assert_allclose(bench.nets.policy(batch.obs).log_probs.detach(), log_pi, atol=1e-5)


def test_iq_learns_value_term_telescopes_on_an_exact_occupancy():
    """A start leads to a state that loops. At γ = 3/4 the occupancy is one row of the first to three of the second."""
    settings = {"residual_weight": 0, "gamma": 0.75, "tau": 0, "absorbing": False, "value_term": "value"}
    bench = Bench("iq-learn", slide(discrete=True), **settings)
    start, loop, ones = torch.tensor([[[1.0, 0]]]), torch.tensor([[[-2.0, 0]]]), torch.ones(1, 4)
    obs, action = torch.cat([start, loop, loop, loop], 1), torch.eye(3)[[0] * 4][None]
    batch = Batch(obs, action, loop.expand(1, 4, 2), 0 * ones, 0.75 * ones, 0 * ones, ones, None)
    first_value = bench.method.value(bench.ctx(), bench.nets.critic, start).item()
    assert bench.method.critic_loss(bench.ctx(), batch).item() == pytest.approx(0.25 * first_value, abs=1e-6)


def test_ppils_weighted_error_has_the_gradient_of_log_mean_exp():
    error = torch.randn(1, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours = torch.autograd.grad(logistic_bellman(error, (torch.arange(9) < 6)[None].float(), 0.7), error)[0]
    torch.testing.assert_close(ours, torch.autograd.grad((0.7 * error[:, :6]).exp().mean().log() / 0.7, error)[0])


def test_ppil_on_expert_rows_at_kappa_zero_is_value_minus_q():
    bench = Bench("ppil-paper", slide(discrete=True), kappa=0, reward_penalty=0, critic_penalty=0)
    batch, ctx = bench.batch(), bench.ctx()
    gap = bench.method.value(ctx, bench.nets.critic, batch.obs) - bench.nets.critic(batch.obs, batch.action)[:, 0]
    assert bench.method.critic_loss(ctx, batch).item() == pytest.approx(gap[batch.expert > 0].mean().item(), abs=1e-5)


def test_filter_without_resets_and_hype_without_expert_rows_are_both_moment_matching():
    matching = Bench("filter", expert_resets=0, expert_share=0, rollouts_kept=10).agent.state()
    np.testing.assert_equal(Bench("hype", expert_share=0, rollouts_kept=10).agent.state(), matching)
    resetting = Bench("filter", expert_resets=1, expert_share=0, rollouts_kept=10).agent.state()
    assert not np.array_equal(resetting["replay.0.0.steps"], matching["replay.0.0.steps"])


def test_expert_resets_touch_neither_evaluation_nor_the_rewards_rollouts():
    far = demonstrations(slide(start=(50.0, 51.0)))
    plan = tiny_plan([tiny("filter", expert_resets=1, scale_inputs=False)], spec=slide(start=(0.0, 0.0)), demos=far)
    trainer = finish(trainer_for(plan))
    assert trainer.learner.replay.rows().obs[:, 0].min() > 30
    assert trainer.learner.replay.rows(ring=ROLLOUTS).obs[:, 0].max() < 5
    assert trainer.evaluations[0][0]["mean_return"] > 0  # paid only near the normal start


@pytest.mark.parametrize(("updates", "rows"), [(0, 51), (200_000, 25), (2_000_000, 2)])
def test_a_hype_batch_holds_its_scheduled_share_of_expert_rows(updates, rows):
    assert Bench("hype-paper", batch_size=256).batch(updates).expert.sum() == rows


def test_changing_the_cost_relabels_rows_already_stored():
    bench = Bench("hype", slide(), n_step=1)
    before = bench.batch().reward
    bench.nets.reward.layers[-1].bias.data += 3
    torch.testing.assert_close(bench.batch().reward, before + 3)


def test_the_absorbing_state_is_worth_its_reward_for_ever():
    bench = Bench("dac", slide(cliff=1.0), gamma=0.9)
    replay = bench.agent.replay
    index = replay.policy_index(torch.linspace(0, 0.999, 200)[None])
    absorbed = replay[index].obs[..., -1] > 0
    target = bench.method.td_target(bench.ctx(), bench.method.label(bench.ctx(), index))
    assert absorbed.any()
    torch.testing.assert_close(target[absorbed], bench.method.reward(bench.nets, replay[index])[absorbed] / 0.1)


def test_sqil_pays_by_source_alone_and_its_values_stay_in_range():
    bench = Bench("sqil-paper", slide(), alpha=0, gamma=0.5, updates_per_step=5, critic_rate=1e-2, tau=0.1)
    bench.agent.replay.clear()
    bench.agent.replay.add(rows_of(bench.plan.demos))
    batch = bench.batch()
    assert batch.reward[0].tolist() == [1] * 8 + [0] * 8
    bench.agent.update(300)
    q = bench.nets.critic(batch.obs, batch.action)
    assert -0.2 < q.min() < q.max() < 2.2


def test_the_authors_ablation_bounds_its_reward_and_target():
    bench = Bench("ail-paper")
    bench.nets.reward[0].layers[-1].bias.data += 50
    bench.nets.target.layers[-1].bias.data += 500
    batch = bench.batch()
    assert batch.reward.abs().max() == 1
    assert bench.method.td_target(bench.ctx(), batch).abs().max() == 100


def test_csils_reward_is_zero_for_a_uniform_density_and_its_soft_optimum_is_that_density():
    bench = Bench("csil", slide(discrete=True), absorbing=False)
    obs = torch.randn(1, 5, 1, 2, generator=torch.Generator().manual_seed(0)).expand(-1, -1, 3, -1).flatten(1, 2)
    every_pair = bench.batch()._replace(obs=obs, action=torch.eye(3).repeat(5, 1)[None])
    reward = bench.method.reward(bench.nets, every_pair).detach().view(5, 3).numpy()
    kernel, value = np.random.default_rng(0).dirichlet(np.ones(5), (5, 3)), np.ones(5)
    for _ in range(200):
        q = reward + 0.9 * kernel @ value
        value = special.logsumexp(q, 1, b=1 / 3)
    np.testing.assert_allclose(value, 0, atol=1e-5)
    np.testing.assert_allclose(special.softmax(q, 1), bench.nets.density(obs[:, ::3]).soft_mode.detach()[0], atol=1e-5)
    for weight in bench.nets.density.layers[-1].parameters():
        weight.data.zero_()
    np.testing.assert_allclose(bench.method.reward(bench.nets, every_pair).detach(), 0, atol=1e-6)


def test_drq_sums_three_rewards_within_an_episode_and_halves_its_noise_on_schedule():
    bench = Bench("expert-paper", slide(), noise_steps=1000)
    replay = bench.agent.replay
    replay.clear()
    episode = rows_of(demonstrations(slide(), 1))
    replay.add(episode._replace(reward=episode.reward + 1))
    index = replay.policy_index((torch.arange(20)[None] + 0.5) / 20)
    np.testing.assert_allclose(bench.method.label(bench.ctx(), index).reward[0], [2.9701] * 18 + [1.99, 1], rtol=1e-6)
    bench.method.lower_noise(bench.ctx(updates=125))
    assert bench.nets.policy.std.item() == pytest.approx(0.55)
