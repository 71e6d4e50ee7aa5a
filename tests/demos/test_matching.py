"""Files are matched to the environment by name."""

import pickle
from dataclasses import replace

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple, flatten

from copt.demos.check import check_demos, fit_demos, prepare_demos
from copt.demos.dataset import Demos, Episode
from copt.demos.matching import Mismatch, match_parts, packed
from copt.demos.options import ReadOptions
from copt.demos.readers import read_demos
from copt.demos.record import record_demos
from copt.envs import EnvSpec
from copt.errors import InputError
from copt.spaces import Part


def parts(text):
    """`pos:3 x` is an array of three and a single number."""
    pairs = (word.partition(":") for word in text.split())
    return [Part(path=tuple(name.split("/")), shape=(int(size),) if size else ()) for name, _, size in pairs]


def columns(stored, wanted, **options):
    stored = parts(stored)
    match = match_parts(stored, sum(part.width for part in stored), parts(wanted), **options)
    return np.concatenate(match.columns).tolist()


@pytest.mark.parametrize(
    ("stored", "wanted", "expected"),
    [
        ("a:1 b:2", "b:2 a:1", [1, 2, 0]),
        ("extra:2 a:1 b:1", "b:1 a:1", [3, 2]),
        ("Joint.Pos:2 GOAL:1", "goal:1 joint_pos:2", [2, 0, 1]),
        ("policy/a:1 policy/b:1", "b:1 a:1", [1, 0]),
        ("arm/pos:1 pos:1", "pos:1 arm/pos:1", [1, 0]),
        ("desired_goal:1 goal:1", "goal:1 desired_goal:1", [1, 0]),
        ("vel_0 pos_10 pos_2 pos_1", "pos:3 vel:1", [3, 2, 1, 0]),
        ("goal_y goal_x state_pos[0] state_pos[1]", "pos:2 goal:2", [2, 3, 1, 0]),
        ("goal_pos_0 goal_0", "goal:1 goal_pos:1", [1, 0]),
        ("state:2 environment_state:1", "environment_state:1 agent_pos:2", [2, 0, 1]),
        ("state:3", "b:1 a:2", [0, 1, 2]),
        ("0 1", "b:1 a:1", [0, 1]),
        ("0 1 2", "0:2 1:1", [0, 1, 2]),
        ("pan lift grip", "joints:2 gripper:1", [0, 1, 2]),
    ],
)
def test_the_columns_that_hold_each_part(stored, wanted, expected):
    assert columns(stored, wanted) == expected


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        ("x:1 y:1", "b:1 a:1"),
        ("x y", "b:1 a:1"),
        ("a:2 b:1", "a:1 b:2"),
        ("achieved_goal:3", "desired_goal:3"),
        ("object_pos:1 vel:1", "pos:1 vel:1"),
        ("left/pos:1 right/pos:1", "pos:1"),
        ("gripper pan lift", "joints:2 gripper:1"),
    ],
)
def test_names_that_do_not_match_are_refused(stored, wanted):
    with pytest.raises(Mismatch, match="no match for"):
        columns(stored, wanted)


def test_the_user_s_order_stands_in_for_names_but_cannot_contradict_them():
    assert columns("x:1 y:1", "b:1 a:1", ordered=True) == [0, 1]
    assert columns("a:1 b:1", "b:1 a:1", ordered=True) == [1, 0]
    with pytest.raises(Mismatch):
        columns("a:1 y:1", "b:1 a:1", ordered=True)


def test_a_transposed_part_is_refused():
    with pytest.raises(Mismatch, match=r"\(2, 3\)"):
        match_parts([Part(path=("a",), shape=(3, 2))], 6, [Part(path=("a",), shape=(2, 3))])


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_parts_packs_as_gymnasium_flattens(seed):
    spaces = {"z": Box(-1, 1, (2, 2)), "n": Discrete(3, start=-1), "m": MultiDiscrete([2, 4])}
    space = Tuple(list(spaces.values()), seed=seed)
    wanted = [
        Part(path=("z",), shape=(2, 2)),
        Part(path=("n",), shape=(), choices=(3,), starts=(-1,)),
        Part(path=("m",), shape=(2,), choices=(2, 4), starts=(0, 0)),
    ]
    order, samples = np.random.default_rng(seed).permutation(3), [space.sample() for _ in range(5)]
    stored = [replace(wanted[i], choices=(), starts=()) for i in order]
    obs = np.float32([np.concatenate([sample[i] for i in order], axis=None) for sample in samples])
    rows = packed(obs, match_parts(stored, 7, wanted).columns, wanted)
    np.testing.assert_array_equal(rows, np.float32([flatten(space, sample) for sample in samples]))


class Chase(gymnasium.Env):
    observation_space = Dict([("b", Box(-9, 9, (1,))), ("a", Box(-9, 9, (1,))), ("side", Discrete(2))])
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.a, self.b = self.np_random.uniform(-1, 1, (2, 1))
        return self.step(0)[0], {}

    def step(self, action):
        self.b = self.b + 0.1 * action
        return {"a": self.a, "b": self.b, "side": int(self.a[0] > 0)}, 0.0, False, False, {}


gymnasium.register("MatchingChase-v0", Chase, max_episode_steps=20)
CHASE = EnvSpec("MatchingChase-v0")


def chased(keys, names=None):
    env, episodes = Chase(), []
    for seed in range(5):
        seen, actions = [env.reset(seed=seed)[0]], []
        for _ in range(20):
            actions.append(np.clip(3 * (env.a - env.b), -1, 1))
            seen.append(env.step(actions[-1])[0])
        episodes.append(Episode(np.array([np.hstack([obs[key] for key in keys]) for obs in seen]), np.array(actions)))
    return Demos(episodes, parts=parts(" ".join(f"{name}:1" for name in (keys if names is None else names))))


def test_fitting_gives_the_environment_s_parts_and_can_be_repeated():
    fitted, _ = fit_demos(chased(["side", "a", "b"]), CHASE)
    b, a, side = chased(["b", "a", "side"]).episodes.obs.T
    np.testing.assert_array_equal(fitted.episodes.obs, np.c_[b, a, 1 - side, side])
    assert [part.name for part in fitted.parts] == ["b", "a", "side"]
    assert fit_demos(fitted, replace(CHASE, obs_keys=("b", "a", "side")))[0] is fitted
    assert fit_demos(replace(fitted), CHASE)[0].digest() == fitted.digest()


@pytest.mark.parametrize(("keys", "names"), [(["side", "a", "b"], None), (["b", "a", "side"], []), (["a", "b"], [])])
def test_obs_keys_apply_to_the_file_too(keys, names):
    fitted, _ = fit_demos(chased(keys, names), replace(CHASE, obs_keys=("a", "b")))
    np.testing.assert_array_equal(fitted.episodes.obs, chased(["a", "b"]).episodes.obs)


def test_other_names_stop_a_launch_until_the_user_orders_them():
    demos = chased(["b", "a", "side"], ["me", "it", "side"])
    with pytest.raises(InputError, match=r"no match for b \(1\), a \(1\).*me \(1\), it \(1\).*--obs"):
        fit_demos(demos, CHASE)
    assert check_demos(demos, CHASE, ReadOptions(obs="me,it,side")).ok


def test_a_discrete_part_with_other_values_is_refused():
    [problem] = check_demos(chased(["b", "a", "a"], ["b", "a", "side"]), CHASE).problems
    assert "side takes the whole numbers 0 to 1" in problem.message


def test_a_mark_holds_only_for_the_same_episodes_and_environment():
    fitted, _ = fit_demos(chased(["b", "a", "side"]), CHASE)
    with pytest.raises(InputError, match="Pendulum"):
        fit_demos(fitted, EnvSpec("Pendulum-v1"))
    fitted.episodes.obs[3, 0] = np.nan
    with pytest.raises(InputError, match="non_finite"):
        fit_demos(fitted, CHASE)


def test_one_array_covers_the_parts_beneath_its_path():
    assert columns("z:1 pair:4", "pair/0:2 pair/1:2 z:1") == [1, 2, 3, 4, 0]


def write_pickle(path, demos, keys):
    steps = [[dict(zip(keys, row[:, None], strict=True)) for row in each.obs] for each in demos.episodes]
    episodes = [{"obs": obs, "actions": each.action} for obs, each in zip(steps, demos.episodes, strict=True)]
    path.write_bytes(pickle.dumps(episodes))


def write_hdf5(path, demos, keys):
    with h5py.File(path, "w") as file:
        for i, each in enumerate(demos.episodes):
            file[f"data/demo_{i}/actions"] = each.action
            for key, column in zip(keys, each.obs.T, strict=True):
                file[f"data/demo_{i}/obs/{key}"] = column[:, None]


def write_csv(path, demos, keys):
    rows = [np.c_[[i] * 21, each.obs, np.r_[each.action, [[np.nan]]]] for i, each in enumerate(demos.episodes)]
    header = ",".join(["episode", *(f"obs_{key}" for key in keys), "action"])
    np.savetxt(path, np.concatenate(rows), "%.9g", ",", header=header, comments="")


@pytest.mark.parametrize(
    ("write", "keys", "names"),
    [
        (write_pickle, ["a", "side", "b"], None),
        (write_hdf5, ["a", "side", "b"], None),
        (write_csv, ["a", "side", "b"], None),
        (write_csv, ["b", "a", "side"], [0, 1, 2]),
    ],
)
def test_files_are_matched_whatever_their_format(tmp_path, write, keys, names):
    write(tmp_path / "demos", chased(keys), names or keys)
    b, a, side = chased(["b", "a", "side"]).episodes.obs.T
    fitted, _ = prepare_demos(tmp_path / "demos", CHASE)
    np.testing.assert_array_equal(fitted.episodes.obs, np.c_[b, a, 1 - side, side])


def test_columns_ordered_by_the_user_stay_so_in_an_object(tmp_path):
    write_csv(tmp_path / "log.csv", chased(["a", "b", "side"]), ["it", "me", "side"])
    fitted, _ = fit_demos(read_demos(tmp_path / "log.csv", ReadOptions(obs="obs_me,obs_it,obs_side")), CHASE)
    np.testing.assert_array_equal(fitted.episodes.obs[:, :2], chased(["b", "a"]).episodes.obs)


def test_a_tuple_of_discrete_parts_is_encoded_as_the_environment_s():
    spec = EnvSpec("Blackjack-v1")
    played = record_demos(lambda obs: int(obs[0] < 17), spec, 20, raw=True)
    numbers = np.transpose([part.argmax(1) for part in np.split(played.episodes.obs, [32, 43], axis=1)])
    plain = replace(played, episodes=replace(played.episodes, obs=numbers), parts=())
    np.testing.assert_array_equal(fit_demos(plain, spec)[0].episodes.obs, played.episodes.obs)


def test_an_object_is_fitted_as_its_file_is(tmp_path):
    spec = EnvSpec("CartPole-v1")
    played = record_demos(lambda obs: np.ones(len(obs), int), spec, 5)
    Demos([replace(each, terminated=None) for each in played.episodes]).save(tmp_path / "demos.npz")
    by_path, by_object = (
        prepare_demos(tmp_path / "demos.npz", spec),
        fit_demos(read_demos(tmp_path / "demos.npz"), spec),
    )
    assert by_path[0].digest() == by_object[0].digest() and by_object[0].transitions().terminated.sum() == 5
