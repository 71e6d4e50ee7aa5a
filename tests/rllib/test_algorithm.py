"""The RLlib classes, used as RLlib's users would, and held equal to the loop without Ray."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from ray import tune
from toy_tasks import Slide, demonstrations, finish, slide, tiny, tiny_plan

from copt.errors import InputError
from copt.local import trainer_for
from copt.rllib import Imitation, ImitationConfig
from copt.rllib.embedded import local_ray

SPEC = slide(cliff=1.2)


@pytest.fixture(scope="module", autouse=True)
def ray_that_finds_the_toy_task(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(request.config.rootpath / "tests"), prepend=":")
        with local_ray(num_cpus=4):
            yield


def config():
    spec = asdict(SPEC)
    return (
        ImitationConfig()
        .environment(spec.pop("id"), env_config=spec)
        .imitation(
            hyperparameters=tiny("copt-ail").settings(), demos=demonstrations(SPEC), env_steps=160, eval_every=80
        )
        .evaluation(evaluation_duration=1)
    )


def train_out(algorithm):
    while not (result := algorithm.train())["done"]:
        pass
    return result


@pytest.fixture(scope="module")
def without_ray():
    return finish(trainer_for(tiny_plan([tiny("copt-ail")])))


def test_remote_runners_give_the_weights_of_the_bare_loop(without_ray):
    algorithm = config().env_runners(num_env_runners=1).build_algo()
    result = train_out(algorithm)
    np.testing.assert_equal(algorithm.trainer.learner.state(), without_ray.learner.state())
    assert (result["env_runners"]["num_env_steps_sampled_lifetime"], result["updates"]) == (160, 40)
    assert algorithm.evaluate() == result["evaluation"]
    obs = torch.tensor([[0.3, 5.0], [-40.0, 5.0]])
    module = algorithm.get_module()
    torch.testing.assert_close(module.forward_inference({"obs": obs})["actions"], without_ray.policy()(obs))
    assert (abs(module.forward_exploration({"obs": obs.repeat(50, 1)})["actions"] - 50) <= 50).all()
    algorithm.stop()


def test_rllibs_own_checkpoints_resume_exactly(without_ray, tmp_path):
    first = config().imitation(iteration_s=0).build_algo()
    while first.train()["env_steps"] < 60:
        pass
    second = Imitation.from_checkpoint(first.save_to_path(tmp_path))
    train_out(second)
    np.testing.assert_equal(second.trainer.learner.state(), without_ray.learner.state())


def test_it_is_a_tune_trainable(without_ray, tmp_path):
    run_config = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    (result,) = tune.Tuner(Imitation, param_space=config(), run_config=run_config).fit()
    assert result.metrics["eval_return"] == without_ray.evaluations[0][-1]["mean_return"]


def test_an_environment_registered_with_tune_is_accepted():
    tune.register_env("slide", lambda env_config: Slide(**env_config))
    result = train_out(config().environment("slide", env_config={"kwargs": {}, "cliff": 1.2}).build_algo())
    assert result["env_steps"] == 160


def test_rllibs_own_hyperparameters_are_refused_rather_than_ignored():
    with pytest.raises(InputError, match="hyperparameters"):
        config().training(lr=0.5).build_algo()


@pytest.mark.slow
def test_two_learners_keep_the_same_weights_and_draw_different_batches(without_ray):
    algorithm = config().learners(num_learners=2).build_algo()
    train_out(algorithm)
    first, second = (state.get() for state in algorithm.learner_group.foreach_learner(lambda x: x.agent.state()))
    for key in first:
        if key.startswith("nets."):
            np.testing.assert_array_equal(first[key], second[key])
    assert first["losses.critic"] != second["losses.critic"]
    algorithm.stop()
