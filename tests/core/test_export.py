"""A policy outside this package: as ONNX, and as an MLflow model."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from camera_tasks import seen

from copt import Policy
from copt.envs import make_env
from copt.export import signature, to_onnx
from copt.methods import build_method
from copt.spaces import Part, Spaces
from copt_service.cli import main

LOPSIDED = Spaces(obs_dim=5, low=(0.0, -0.3), high=(10.0, 0.1))
NARROW = Spaces(obs_dim=5, low=(-2.0,), high=(2.0,))
WIDE = Spaces(obs_dim=5, low=(0.0, -3000.0), high=(100.0, 500.0))
PARTS = (
    Part(path=("arm", "joints"), shape=(2, 2), dtype="float64"),
    Part(path=("cat",), shape=(), dtype="int64", choices=(3,), starts=(1,)),  # the exporter names a value so too
    Part(path=("action",), shape=(2,)),
)
ARM = Spaces(obs_dim=9, parts=PARTS, low=(-9.0, 0.0), high=(9.0, 1.0))


def random_policy(spaces, method="copt-ail", **fields):
    policy = Policy(replace(build_method(method, {"policy_width": 32}).architecture(spaces), **fields))
    generator = torch.Generator().manual_seed(0)
    for weight in policy.parameters():
        weight.copy_(torch.randn(weight.shape, generator=generator) / weight.shape[-min(2, weight.ndim)] ** 0.5)
    policy.scaling.encoder.fit(3 + 2 * torch.randn(50, policy.architecture.columns, generator=generator), floor=0.01)
    return policy


def strong_policy():
    return random_policy(ARM, history=2, chunk=3, anchors=(1, -1), differences=((0, 7),), angles=(2, 3))


def episode(steps):
    rng = np.random.default_rng(0)
    return [
        {
            "action": np.float32(rng.normal(size=2)),
            "cat": rng.integers(1, 4),
            "arm": {"joints": rng.normal(size=(2, 2))},
        }
        for _ in range(steps)
    ]


@pytest.mark.parametrize(
    ("method", "spaces"),
    [
        ("copt-ail", NARROW),
        ("copt-ail", Spaces(obs_dim=4, choices=3)),
        pytest.param("copt-ail", WIDE, marks=pytest.mark.slow),
        pytest.param("copt-ail", Spaces(obs_dim=4, branches=(3, 2)), marks=pytest.mark.slow),
        pytest.param("csil", LOPSIDED, marks=pytest.mark.slow),
        pytest.param("copt-ail-paper", LOPSIDED, marks=pytest.mark.slow),
    ],
)
def test_onnx_matches_the_policy(method, spaces):
    policy = random_policy(spaces, method)
    model = to_onnx(policy)
    session = onnxruntime.InferenceSession(model)
    inputs = [(i.name, i.type, i.shape) for i in session.get_inputs()]
    assert inputs == [("obs", "tensor(float)", ["batch", spaces.obs_dim])]
    assert b"site-packages" not in model
    rng = np.random.default_rng(0)
    for batch in 1, 7:
        obs = rng.normal(3, 4, (batch, spaces.obs_dim)).astype(np.float32)
        [action] = session.run(None, {"obs": obs})
        np.testing.assert_allclose(action, policy.act(obs), rtol=0, atol=1e-5, strict=True)
    [wild] = session.run(None, {"obs": 1e6 * obs})
    assert (np.float32(spaces.low or 0) <= wild).all() and (wild <= np.float32(spaces.high or 2)).all()


def test_onnx_with_named_parts_history_and_chunks_plays_the_policys_episode(tmp_path, capsys):
    policy, steps = strong_policy(), episode(6)
    policy.save(tmp_path)
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "policy.onnx"), "--parts"]) == 0
    assert capsys.readouterr().out.endswith(
        "arm/joints float64 [batch, 2, 2, 2], cat int64 [batch, 2], obs/action float32 [batch, 2, 2] "
        "-> action float32 [batch, 3, 2]\n"
    )
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    histories = [steps[0], steps[0]], [steps[2], steps[3]]
    feed = {
        given.name: np.array([[part.find(obs) for obs in history] for history in histories])
        for given, part in zip(session.get_inputs(), PARTS, strict=True)
    }
    [chunks] = session.run(None, feed)
    np.testing.assert_allclose(chunks.reshape(6, 2), [policy.act(obs) for obs in steps], atol=1e-5)
    described = json.loads(session.get_modelmeta().custom_metadata_map["copt"])
    assert (described["history"], described["chunk"]) == (2, 3)
    assert [part["columns"] for part in described["parts"]] == [[0, 4], [4, 7], [7, 9]]
    assert described["parts"] == json.loads((tmp_path / "policy.json").read_text())["parts"]


def camera_policy():
    """A policy that reads two of its environment's four parts, and an episode of what it reads."""
    env = make_env(seen(policy_keys=("wrist", "joints")))
    policy = random_policy(env.spaces)
    for camera in policy.vision.cameras:
        camera.scale.variance.fill_(1)
    frames = np.random.default_rng(0).integers(256, size=(1, 50, len(policy.architecture.lags), env.spaces.pixels))
    policy.vision.calibrate(torch.tensor(frames))
    env.reset(seed=0)
    steps = [env.step(np.float32([0.5, -0.3])) and env.raw_obs for _ in range(7)]
    return policy, [{key: obs[key] for key in ("joints", "wrist")} for obs in steps]


def test_onnx_takes_raw_frames_and_only_the_policys_parts():
    policy, steps = camera_policy()
    model, window = to_onnx(policy), policy.architecture.window
    assert signature(model).startswith(
        f"joints float32 [batch, {window}, 1], wrist uint8 [batch, {window}, 3, 16, 20] ->"
    )
    padded = [steps[0]] * (window - 1) + steps
    feed = {key: np.array([[obs[key] for obs in padded[t : t + window]] for t in range(7)]) for key in steps[0]}
    session = onnxruntime.InferenceSession(model)
    [actions] = session.run(None, feed)
    np.testing.assert_allclose(actions, [policy.act(obs) for obs in steps], atol=1e-5, equal_nan=False)
    assert abs(session.run(None, feed | {"wrist": 255 - feed["wrist"]})[0] - actions).max() > 1e-3


def test_float32_export_of_a_wide_policy_holds_no_float64(tmp_path):
    random_policy(WIDE).save(tmp_path)
    out = tmp_path / "policy.onnx"
    assert main(["export", str(tmp_path), "--out", str(out), "--float32"]) == 0
    assert onnx.TensorProto.DOUBLE not in {weight.data_type for weight in onnx.load(out).graph.initializer}
    obs = np.ones((3, 5), np.float32)
    [action] = onnxruntime.InferenceSession(out).run(None, {"obs": obs})
    np.testing.assert_allclose(action, Policy.load(tmp_path).act(obs), rtol=0, atol=1e-2)


def test_export_never_overwrites_and_refuses_parts_that_it_does_not_know(tmp_path):
    random_policy(NARROW).save(tmp_path)
    command = ["export", str(tmp_path), "--out", str(tmp_path / "policy.onnx")]
    assert main([*command, "--parts"]) == 2
    (tmp_path / "policy.onnx").write_text("mine")
    assert main(command) == 2
    assert (tmp_path / "policy.onnx").read_text() == "mine"


PLAY = """
import json, sys
sys.modules["ray"] = sys.modules["copt"] = sys.modules["copt_service"] = None
import mlflow.pyfunc, numpy as np, pandas as pd
strong, plain, camera = (mlflow.pyfunc.load_model(f"{sys.argv[1]}/{name}") for name in ("strong", "plain", "camera"))
steps, views = json.load(sys.stdin)
seen = [camera.predict(obs | {"wrist": np.uint8(obs["wrist"])}).tolist() for obs in views]
strong.predict(steps[-1])
played = [strong.predict(obs, params={"reset": obs is steps[0]}) for obs in steps]
rows = [plain.predict(np.ones((3, 5))), plain.predict(pd.DataFrame(np.ones((3, 5)))).to_numpy()]
print(json.dumps([np.array(played).tolist(), np.array(rows).tolist(), seen]))
"""


@pytest.mark.slow
def test_the_mlflow_model_takes_what_act_takes_and_loads_without_this_package(tmp_path):
    from copt_service.tracking.model import save_model

    strong, plain, steps = strong_policy(), random_policy(NARROW), episode(5)
    camera, views = camera_policy()
    for name, policy in ("strong", strong), ("plain", plain), ("camera", camera):
        policy.save(tmp_path / "policy")
        save_model(tmp_path / "policy", tmp_path / name)
    given = json.dumps([steps, views], default=lambda value: value.tolist())
    done = subprocess.run(
        [sys.executable, "-c", PLAY, tmp_path], input=given, capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    played, rows, actions = json.loads(done.stdout)
    np.testing.assert_allclose(actions, [camera.act(obs) for obs in views], atol=1e-5)
    np.testing.assert_allclose(played, [strong.act(obs) for obs in steps], atol=1e-5)
    np.testing.assert_allclose(rows, [plain.act(np.ones((3, 5)))] * 2, atol=1e-5)
