"""One suite over every registered method, on a GPU too where there is one."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from toy_tasks import Slide, demonstrations, finish, slide, tiny, tiny_plan

from copt.errors import InputError
from copt.local import trainer_for
from copt.methods import build_method, names

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
every_method = pytest.mark.parametrize("name", names())


def trained(*args, **kwargs):
    return finish(trainer_for(tiny_plan(*args, **kwargs), DEVICE))


def weights(trainer):
    return {key: value for key, value in trainer.learner.state().items() if key.startswith("nets.")}


def curve(trainer, run=0):
    return [(point["env_steps"], point["mean_return"]) for point in trainer.evaluations[run]]


@cache
def plain(name):
    return trained([tiny(name)])


@every_method
def test_the_same_seed_gives_the_same_weights_even_with_a_stop_on_the_way(name):
    plan = tiny_plan([tiny(name)])
    first, second = trainer_for(plan, DEVICE), trainer_for(plan, DEVICE)
    while not first.advance(seconds=0)["done"] and first.env_steps < 50:
        pass
    second.load_snapshot(first.snapshot())
    np.testing.assert_equal(finish(second).learner.state(), plain(name).learner.state())
    assert curve(second) == curve(plain(name))
    assert second.errors == [None]


@every_method
def test_a_stack_equals_its_runs_alone(name):
    other = tiny(name, critic_rate=7e-4, actor_rate=2e-4, pretrain_rate=2e-3, gamma=0.9, alpha=0.1)
    stack = weights(trained([tiny(name), other], seeds=(0, 5)))
    alone = weights(plain(name)), weights(trained([other], seeds=(5,)))
    for key, both in stack.items():
        # Adam turns rounding in a gradient near zero into a whole step, so a few weights may differ by that much.
        error = abs(both - np.concatenate([run[key] for run in alone]))
        assert np.median(error) < (1e-5 if DEVICE == "cpu" else 1e-3) or both.size < 8, key
        assert error.max() < 0.02, key


@every_method
def test_the_true_reward_reaches_no_imitator(name):
    spec = slide(cliff=1.2, corrupt=True)
    corrupted = weights(trained([tiny(name)], spec=spec, demos=demonstrations(spec)))
    same = all(np.array_equal(value, weights(plain(name))[key]) for key, value in corrupted.items())
    assert same == (not name.startswith("expert"))


@every_method
def test_every_step_used_for_learning_is_counted(name):
    method = tiny(name)
    trainer = trainer_for(tiny_plan([method]), DEVICE)
    Slide.learning_steps.clear()
    finish(trainer)
    assert len(Slide.learning_steps) - trainer.eval_steps == trainer.env_steps == 160 * method.interacts
    if method.interacts:
        assert trainer.progress.updates == (30 if name.startswith(("filter", "hype")) else 40)


@every_method
def test_discrete_actions_are_learned_from_or_refused_before_launch(name):
    spec = slide(discrete=True, cliff=1.2)
    if name == "expert-paper":
        with pytest.raises(InputError, match="discrete"):
            tiny_plan([tiny(name)], spec=spec)
        return
    trainer = trained([tiny(name)], spec=spec, env_steps=80)
    assert trainer.errors == [None]
    obs = torch.randn(50, 2, generator=torch.Generator().manual_seed(0))
    learner = trainer.learner
    deployed = getattr(learner.nets, "average", learner.nets.policy)
    chosen = deployed(learner.scaling.encoder(obs.to(DEVICE)[None, :, None])).logits[0].argmax(-1).cpu().numpy()
    np.testing.assert_array_equal(trainer.policy().act(obs.numpy()), chosen, strict=True)


@every_method
def test_the_stored_settings_rebuild_the_method_on_any_device(name):
    method = build_method(name, device="cuda")
    assert build_method(name, method.settings(), device="cpu") == method


@pytest.mark.parametrize(("name", "different"), [("policy-pretrained-ail", 1), ("ail", 2)])
def test_the_ablations_differ_only_in_what_is_pretrained(name, different):
    ours, theirs = build_method("copt-ail").settings(), build_method(name).settings()
    assert {key for key in ours if ours[key] != theirs[key]} == set(["pretrain_reward", "pretrain_policy"][:different])


def test_a_run_that_diverges_leaves_the_rest_of_its_stack_alone():
    stack = trained([tiny("copt-ail", density_rate=1e9, density_decay=1e9), tiny("copt-ail")], seeds=(1, 0))
    assert stack.errors[0].startswith("diverged")
    assert stack.errors[1] is None
    np.testing.assert_allclose(curve(stack, 1), curve(plain("copt-ail")))


def test_filter_without_simulator_states_is_refused():
    demos = demonstrations(slide())
    with pytest.raises(InputError, match="no simulator states"):
        tiny_plan([tiny("filter")], demos=replace(demos, episodes=replace(demos.episodes, state=None)))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("copt-ial", {}, "Did you mean 'copt-ail'"),
        ("copt-ail", {"gama": 0.9}, "Did you mean 'gamma'"),
        ("copt-ail", {"gamma": 1.5}, "between 0 and"),
        ("copt-ail", {"alpha": float("nan")}, "between 0 and"),
        ("copt-ail", {"width": "wide"}, "valid integer"),
        ("no_such_module:Method", {}, "Cannot import"),
        ("math:pi", {}, "not a method"),
    ],
)
def test_bad_names_and_values_are_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        build_method(name, settings)
