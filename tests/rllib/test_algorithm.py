"""The RLlib classes, used as RLlib's users would, and held equal to the loop without Ray."""

from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
import torch
from camera_tasks import QUICK, demos_in, frames_at, seen
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from scipy.stats import ks_2samp
from toy_tasks import Slide, demonstrations, finish, slide, tiny, tiny_plan

from copt.core.explorer import Explorer
from copt.errors import InputError
from copt.local import trainer_for
from copt.rllib import Imitation, ImitationConfig
from copt.rllib.embedded import local_ray
from copt.training.snapshot_format import Snapshot, is_bulky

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
    torch.manual_seed(0)
    explored = module.forward_exploration({"obs": obs[:1].repeat(4000, 1)})["actions"]
    explorer = Explorer(without_ray.plan.architecture, without_ray.scaling, 1, 4000)
    explorer.load(without_ray.latest(0).networks["deployed"])
    in_training = explorer.act(obs[:1].repeat(4000, 1).numpy(), np.random.default_rng(0).random((4000, 1), np.float32))
    assert explored.std() > 1 and ks_2samp(explored[:, 0], in_training[:, 0]).pvalue > 1e-3
    assert result["env_runners"]["episode_len_max"] == 20
    algorithm.stop()


@pytest.mark.slow
def test_frames_reach_a_remote_learner_and_its_snapshots_in_pieces(tmp_path):
    spec, method = seen(), tiny("sqil", **QUICK, updates_per_step=0.002, round_steps=2000)
    demos, sizes = demos_in(spec), {"env_steps": 12_000, "eval_every": 12_000}
    own = asdict(spec)
    given = ImitationConfig().environment(own.pop("id"), env_config=own).evaluation(evaluation_duration=1)
    given = given.imitation(method="sqil", hyperparameters=method.settings(), demos=demos, **sizes)
    algorithm = given.learners(num_learners=1).env_runners(num_env_runners=1).build_algo()
    untrained = algorithm.snapshot()
    train_out(algorithm)
    algorithm.save_snapshot(tmp_path / "snapshot")
    saved = Snapshot.read(tmp_path / "snapshot").groups["agent"]
    assert any(map(is_bulky, saved.values()))
    expected = finish(trainer_for(tiny_plan([method], spec=spec, demos=demos, **sizes))).learner.state()
    np.testing.assert_equal(saved, expected)
    algorithm.load_snapshot(untrained)
    algorithm.load_snapshot(tmp_path / "snapshot")
    np.testing.assert_equal(Snapshot.read(algorithm.snapshot()).groups["agent"], expected)
    algorithm.stop()


def test_callbacks_and_the_module_work_with_cameras():
    spec, episodes = asdict(seen()), []
    algorithm = (
        ImitationConfig()
        .environment(spec.pop("id"), env_config=spec)
        .imitation(method="bc", hyperparameters=tiny("bc", **QUICK).settings(), demos=demos_in(seen()))
        .evaluation(evaluation_duration=1)
        .callbacks(on_episode_end=lambda episode, **_: episodes.append(episode.get_observations(-1)))
        .build_algo()
    )
    train_out(algorithm)
    policy, [last] = algorithm.policy(), episodes
    np.testing.assert_array_equal(last["frames"], frames_at([last["vectors"]])[0], strict=True)
    window = torch.tensor(policy.spaces.join(last["vectors"], last["frames"])).expand(1, policy.architecture.window, -1)
    torch.testing.assert_close(algorithm.get_module().forward_inference({"obs": window})["actions"], policy(window))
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


def test_a_creator_registered_with_tune_learns_where_it_runs(tmp_path):
    def create(context):
        (tmp_path / f"{context.worker_index}-of-{context.num_workers}-env-{context.vector_index}").touch()
        return Slide(**context)

    tune.register_env("slide", create)
    registered = config().environment("slide", env_config={"kwargs": {}, "cliff": 1.2})
    algorithm = registered.env_runners(num_env_runners=1, num_envs_per_env_runner=2).build_algo()
    assert train_out(algorithm)["env_steps"] == 160
    algorithm.stop()
    assert {file.name for file in tmp_path.iterdir()} == {"0-of-0-env-0", "1-of-1-env-0", "1-of-1-env-1"}


def test_callbacks_see_every_episode_and_their_metrics_reach_the_result():
    events, whole = Counter(), []

    class Counting(RLlibCallback):
        def on_algorithm_init(self, *, algorithm, **kwargs):
            events["init"] += algorithm.trainer.env_steps == 0

        def on_episode_start(self, *, episode, **kwargs):
            events["start"] += len(episode) == 0

        def on_episode_step(self, *, metrics_logger, env_runner, **kwargs):
            events["training step" if metrics_logger is env_runner.metrics else "evaluation step"] += 1

        def on_episode_end(self, *, episode, metrics_logger, env_runner, **kwargs):
            events["end"] += 1
            metrics_logger.log_value("ended", 1, reduce="lifetime_sum")
            if metrics_logger is env_runner.metrics and (len(episode) == 20 or episode.is_terminated):
                whole.append(episode.get_return())

    def count_evaluation(**kwargs):
        events["evaluations"] += 1

    counted = config().imitation(iteration_s=600).callbacks(Counting, on_evaluate_end=count_evaluation)
    result = train_out(counted.build_algo())
    assert (events["init"], events["evaluations"]) == (1, 3)
    assert (events["training step"], events["evaluation step"]) == (160, result["eval_steps"])
    assert events["start"] - events["end"] in (0, 1)
    assert result["env_runners"]["ended"] == events["end"] - 3
    assert result["env_runners"]["episode_return_mean"] == pytest.approx(np.mean(whole))


def test_weights_move_to_another_algorithm_and_the_learner_s_module_acts_with_them():
    trained, fresh = config().build_algo(), config().debugging(seed=1).build_algo()
    train_out(trained)
    obs = torch.tensor([[0.3, 5.0], [-0.9, 5.0]])
    expected = trained.policy()(obs)
    assert not torch.allclose(fresh.policy()(obs), expected)
    fresh.set_weights(weights := trained.get_weights())
    torch.testing.assert_close(fresh.policy()(obs), expected)
    [acted] = fresh.learner_group.foreach_learner(lambda x: x.module["default_policy"].forward_inference({"obs": obs}))
    torch.testing.assert_close(acted.get()["actions"], expected)
    weights["default_policy"].popitem()
    with pytest.raises(InputError, match="does not fit"):
        fresh.set_weights(weights)


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        ("training", "lr", 1e-3),
        ("training", "gamma", 0.99),
        ("training", "num_epochs", 3),
        ("env_runners", "env_to_module_connector", lambda *args: []),
        ("env_runners", "explore", False),
        ("env_runners", "rollout_fragment_length", 10),
        ("environment", "clip_rewards", True),
        ("rl_module", "model_config", {"fcnet_hiddens": [8]}),
        ("evaluation", "evaluation_interval", 1),
        ("evaluation", "evaluation_config", {"explore": True}),
        ("evaluation", "evaluation_duration_unit", "timesteps"),
        ("evaluation", "evaluation_duration", "auto"),
        ("evaluation", "custom_evaluation_function", print),
        ("reporting", "min_time_s_per_iteration", 5),
    ],
)
def test_an_option_that_would_be_ignored_is_refused_by_name(section, name, value):
    with pytest.raises(InputError, match=name):
        getattr(ImitationConfig(), section)(**{name: value}).validate()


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


def test_the_config_in_a_checkpoint_of_the_first_release_keeps_the_settings_that_it_ran_with():
    state = ImitationConfig().environment("Pendulum-v1").env_runners(num_envs_per_env_runner=8).get_state()
    del state["init"], state["stop"]
    config = ImitationConfig.from_state(state | {"lr": 0.001, "gamma": 0.99, "hyperparameters": {"width": 16}})
    config.validate()
    assert config.num_envs_per_env_runner == 8
    assert [config.hyperparameters[key] for key in ("task", "width", "updates_per_step")] == ["gait", 16, 1]
