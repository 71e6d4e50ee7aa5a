"""From an experiment to trials and their resources, on clusters that are only described."""

from dataclasses import asdict

import pytest
from camera_tasks import demos_in, seen

from copt.demos.experts import TASKS
from copt.envs import EnvSpec, make_env
from copt.errors import InputError
from copt.rllib import Imitation
from copt.spaces import Part, Spaces
from copt_service.experiment import Resources, load_experiment, overridden
from copt_service.tuning.plan import check_methods, expert_experiments, first_drafts, pack, prepare_tasks
from copt_service.tuning.resources import GIB, Cluster, Layout, fits
from copt_service.tuning.tasks import Prepared, prepare
from copt_service.tuning.trial import TrialConfig, algorithm_config
from copt_service.yaml_input import presets

LAPTOP = Cluster([{"CPU": 2, "memory": 8 * GIB}])
SERVER = Cluster([{"CPU": 16, "memory": 64 * GIB}])
GPU = Cluster([{"CPU": 16, "GPU": 1, "memory": 100 * GIB}], gpu_bytes=80 * GIB)


def plan(cluster, *overrides):
    return trials_of(overridden({"env": "a"}, overrides), cluster, has_states=False)


def trials_of(experiment, cluster, has_states=True):
    check_methods(experiment)
    spaces = Spaces(obs_dim=24, low=(-1.0,) * 6, high=(1.0,) * 6)
    tasks = [Prepared(task, spaces, has_states, episodes=10) for task in experiment.each_task()]
    return pack(experiment, first_drafts(experiment, tasks, cluster.device(experiment.resources)), cluster)


def sizes(trials):
    return [len(trial.runs) for trial in trials]


def test_every_combination_is_one_run_and_a_method_ignores_dimensions_that_it_lacks():
    trials = plan(LAPTOP, "env=a,b", "method=copt-ail,bc", "seeds=0,1", "num_demos=1,5", "search.space.beta=1,2,3")
    runs = [run for trial in trials for run in trial.runs]
    assert len({run.name for run in runs}) == len(runs) == 2 * 2 * 2 * (3 + 1)
    assert runs[0].settings == {"num_demos": 1, "beta": 1}
    assert {trial.env_steps for trial in trials if trial.runs[0].method == "bc"} == {0}


def test_no_two_runs_or_tasks_share_a_file_name():
    names = ["arm", "arm-copt", "机械臂", "рука", "a b", "A-b", "?", "!", "x" * 70 + "1", "x" * 70 + "2", "é" * 200]
    experiment = overridden({"env": [{"id": "a", "name": name} for name in names], "method": "copt-ail,ail"}, [])
    runs = [run.name for trial in trials_of(experiment, LAPTOP) for run in trial.runs]
    assert len({name.casefold() for name in runs}) == 2 * len(names) and max(len(name.encode()) for name in runs) < 200
    assert {"arm-copt-ail-seed0", "arm-copt-ail-seed0-2", "机械臂-ail-seed0", "рука-ail-seed0"} <= set(runs)
    assert len({task.stem.casefold() for task in experiment.each_task()}) == len(names)


def camera_trials(cluster, *overrides, side=64):
    experiment = overridden({"env": "a", "env_steps": 100_000}, overrides)
    spaces = Spaces(obs_dim=0, images=(Part(shape=(side, side, 3), dtype="uint8"),), low=(-1.0,), high=(1.0,))
    tasks = [Prepared(task, spaces, False, episodes=10) for task in experiment.each_task()]
    return pack(experiment, first_drafts(experiment, tasks, "cpu"), cluster)


def test_camera_runs_reserve_their_frames_so_that_a_node_takes_no_more_than_it_holds():
    cluster = Cluster([{"CPU": 8, "memory": 5 * GIB}])
    layout = camera_trials(cluster, "seeds=0,1,2,3,4,5,6,7")[0].layout
    assert layout.memory > 100_000 * 64 * 64 * 3 and layout.cpus > 1
    assert fits(2 * layout.bundles(), cluster.nodes) and not fits(
        3 * [{"CPU": 1, "memory": layout.memory}], cluster.nodes
    )
    assert not plan(cluster)[0].layout.memory
    with pytest.raises(InputError, match="make the images smaller"):
        camera_trials(cluster, "hyperparameters.replay_size=100000", side=224)


def test_the_keys_for_cameras_and_actions_reach_the_task():
    given = ["env=dm_control/walker-walk", "env.pixels=true", "env.policy_keys=pixels,velocity", "demos.action=none"]
    [task] = overridden({}, given).each_task()
    assert task.spec == EnvSpec("dm_control/walker-walk", pixels=True, policy_keys=("pixels", "velocity"))
    assert task.demos.ignores_actions
    with pytest.raises(InputError, match="there is no path"):
        overridden({"env": "a"}, ["demos.action=torque"])


def test_an_experts_recordings_lose_their_actions_under_action_none(tmp_path):
    [task] = overridden(
        {"env": asdict(seen()), "demos": {"action": "none", "expert": {"env_steps": 9}}}, []
    ).each_task()
    prepared = prepare(task, needs_demos=True)
    prepared.adopt(demos_in(task.spec))
    prepared.store(tmp_path)
    assert not prepared.demos.has_actions and prepared.demos.digest() == prepared.digest
    assert prepared.demos.episodes.frames.tobytes() == demos_in(task.spec).episodes.frames.tobytes()


def test_hyperparameters_suit_the_number_of_environments():
    [one], [many] = (plan(LAPTOP, f"resources.envs_per_runner={envs}") for envs in (1, 256))
    assert one.runs[0].hyperparameters["round_steps"] < 256 <= many.runs[0].hyperparameters["round_steps"]


def test_the_more_specific_hyperparameter_wins():
    given = ["hyperparameters={width: 8, beta: 2, bc: {width: 9}}", "pretrain_steps=7", "search.space.beta=3"]
    ours, bc = (trial.runs[0].hyperparameters for trial in plan(LAPTOP, "method=copt-ail,bc", *given))
    assert (ours["width"], ours["beta"], ours["pretrain_steps"], bc["width"], bc["pretrain_steps"]) == (8, 3, 7, 9, 7)


@pytest.mark.parametrize(
    ("cluster", "overrides", "layout"),
    [
        (LAPTOP, [], Layout(cpus=2, cpus_per_learner=2)),
        (LAPTOP, ["seeds=0..2"], Layout()),
        (LAPTOP, ["resources.runners=2"], Layout(runners=2, cpus_per_runner=0.5, cpus_per_learner=0.5)),
        (LAPTOP, ["resources.learners=2"], Layout(cpus=0.5, cpus_per_runner=0.5, learners=2, cpus_per_learner=0.5)),
        (SERVER, [], Layout(cpus=4, runners=1, evaluators=1, cpus_per_learner=4)),
        (GPU, [], Layout(gpus=1, runners=1, evaluators=2)),
        (GPU, ["seeds=0..63"], Layout(gpus=1, runners=8, evaluators=7)),
        (GPU, ["env=a,b,c,d,e", "seeds=0..2"], Layout(gpus=0.25, runners=2, evaluators=1)),
        (GPU, ["resources.gpus=0.5"], Layout(gpus=0.5, runners=1, evaluators=2)),
    ],
)
def test_default_resources_fit_the_machine(cluster, overrides, layout):
    assert {trial.layout for trial in plan(cluster, *overrides)} == {layout}


@pytest.mark.parametrize("layout", [Layout(cpus=2, gpus=0.5, runners=2, evaluators=1), Layout(gpus=1, learners=2)])
def test_a_trial_reserves_what_rllib_would(layout):
    trial = plan(LAPTOP)[0].model_copy(update={"layout": layout})
    unused = dict.fromkeys(("demos", "init", "stop", "out", "prints", "checkpoints", "checkpointing"))
    given = TrialConfig(trial, EnvSpec("Pendulum-v1"), eval_episodes=1, resources=Resources(), **unused)
    assert Imitation.default_resource_request(algorithm_config(given, None)).bundles == layout.bundles()


def test_bundles_must_fit_single_nodes():
    assert not fits([{"CPU": 2}], [{"CPU": 1}, {"CPU": 1}])
    assert not fits([{"CPU": 1}] * 3, [{"CPU": 2}])
    assert fits([{"CPU": 1}, {"CPU": 1, "GPU": 1}], [{"CPU": 1, "GPU": 1}, {"CPU": 1}])


def test_runs_stack_on_a_gpu_when_they_differ_in_seed_or_scalars_only():
    sweep = ["seeds=0..2", "search.space={critic_rate: [1e-3, 2e-3], width: [64, 128]}"]
    assert sizes(plan(GPU, *sweep)) == sizes(plan(LAPTOP, *sweep, "stack=true")) == [6, 6]
    assert sizes(plan(GPU, *sweep, "stack=4")) == [3] * 4
    assert sizes(plan(GPU, "seeds=0..2", "env=a,b", "num_demos=1,2")) == [3] * 4
    for unstacked in plan(LAPTOP, *sweep), plan(GPU, *sweep, "stack=false"), plan(GPU, *sweep, "search.asha=true"):
        assert sizes(unstacked) == [1] * 12


def test_stacks_are_sized_to_the_memory_and_spread_over_idle_gpus():
    long = ["seeds=0..63", "env_steps=1e6", "hyperparameters.replay_size=1e6"]
    replay_bytes = 10**6 * (24 + 6 + 24) * 4
    stacks = sizes(plan(Cluster(GPU.nodes, gpu_bytes=4 * GIB), *long))
    assert sum(stacks) == 64 and GIB < max(stacks) * replay_bytes < 4 * GIB
    assert sizes(plan(Cluster(GPU.nodes * 4, gpu_bytes=80 * GIB), *long)) == [16] * 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["resources.runners=64"], r"needs 65 CPUs \(64 runners\), which does not fit this machine's 2 CPUs. Lower"),
        (["resources.device=cuda"], "Set resources.device=cpu"),
        (["hyperparameters.width=60000"], "GiB, which does not fit"),
        (["hyperparameters.widht=1"], "Did you mean 'width'"),
        (["hyperparameters.copt-ali.width=1"], "Did you mean 'copt-ail'"),
        (["hyperparameters.width=[1, 2]"], "move it to search.space"),
        (["search.space.gama=0.9"], "Did you mean 'gamma'"),
        (["search.space.gamma.uniform=[0.5, 2]"], "gamma is 2"),
        (["method=filter"], "no simulator states"),
        (["seeds=1..15000", "env=a,b"], "limit of 20,000 runs"),
    ],
)
def test_what_cannot_run_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        plan(LAPTOP, *overrides)


def test_a_request_may_exceed_the_cluster_if_nodes_are_awaited():
    assert plan(LAPTOP, "resources.runners=64", "resources.wait_s=60")[0].layout.runners == 64


def test_tasks_that_train_their_experts_alike_share_an_experiment():
    tasks = {"b": {"demos": {"expert": {"env_steps": 9}}}, "c": {"demos": None}}
    experiment = overridden({"env": "a,b,c", "demos": {"expert": {"env_steps": 5}}, "tasks": tasks}, [])
    (experts,) = expert_experiments(experiment)
    assert [(task.name, task.env_steps) for task in experts.each_task()] == [("a", 5), ("b", 9)]
    assert experts.method == ["expert"]


@pytest.mark.parametrize("name", presets())
def test_every_preset_can_be_planned_and_knows_where_its_demonstrations_come_from(name):
    experiment = load_experiment(name)
    for each in [experiment, *expert_experiments(experiment)]:
        assert trials_of(each, GPU) and trials_of(each, LAPTOP)
    needs_demos = any(method.needs_demos for method in check_methods(experiment))
    for task in experiment.each_task():
        if task.spec.id.startswith("metaworld/"):  # it brings its expert, and test_install.py builds it
            continue
        make_env(task.spec).close()
        assert task.demos.expert or task.name in TASKS or not needs_demos

    with_files = load_experiment(name, ["demos=/data/{task}.npz"])
    assert all(task.demos.path == f"/data/{task.name}.npz" for task in with_files.each_task())
    assert not expert_experiments(with_files)


def test_targets_are_checked_for_recordings_without_actions_or_without_vectors(tmp_path):
    def check(spec, demos, **keys):
        demos.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npz")
        env = {key: value for key, value in asdict(spec).items() if value}
        prepare_tasks(overridden({"env": env, "demos": str(path), **keys}, []))

    check(seen(parts=["position"]), demos_in(seen(parts=["position"])).without_actions(), stop={"score": 0.9})
    search = {"space": {"gamma": [0.9, 0.99]}, "metric": "end_distance"}
    with pytest.raises(InputError, match="parts that are not images"):
        check(seen(parts=["front"]), demos_in(seen(parts=["front"])), search=search)
