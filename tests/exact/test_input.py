import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from copt.errors import InputError
from copt.exact import benchmarks
from copt.exact.files import load_mdp, save_mdp
from copt.exact.linear_mdp import LinearMdp
from copt.exact.settings import Ogapi, Pgapi, Tabular

KERNEL = np.full((2, 3, 2), 0.5)
GOOD = {"kernel": KERNEL, "reward": np.zeros((2, 3)), "start": [1, 0], "horizon": 4}


def written(folder, **changes):
    np.savez(folder / "mdp.npz", **{name: value for name, value in (GOOD | changes).items() if value is not None})
    return folder / "mdp.npz"


@pytest.mark.parametrize("name", benchmarks.BENCHMARKS)
def test_a_saved_mdp_comes_back(name, tmp_path):
    mdp = benchmarks.BENCHMARKS[name]()
    save_mdp(mdp, tmp_path / "mdp.npz")
    loaded = load_mdp(tmp_path / "mdp.npz")
    assert type(loaded) is type(mdp)
    assert loaded.constants == pytest.approx(mdp.constants)
    for array in ("kernel", "reward", "start", "features", "reward_features", "behaviour"):
        if getattr(mdp, array, None) is not None:
            np.testing.assert_allclose(getattr(loaded, array), getattr(mdp, array))


def test_the_horizon_comes_from_the_caller_the_file_or_the_shapes(tmp_path):
    assert load_mdp(written(tmp_path), horizon=9).horizon == 9
    assert load_mdp(written(tmp_path)).horizon == 4
    assert load_mdp(written(tmp_path, horizon=None, reward=np.zeros((7, 2, 3)))).horizon == 7


def test_a_float32_kernel_is_accepted_and_stored_once_for_all_steps(tmp_path):
    kernel = np.random.default_rng(0).dirichlet(np.ones(2), (2, 3)).astype(np.float32)
    mdp = replace(load_mdp(written(tmp_path, kernel=kernel)), temperature=0.5)
    np.testing.assert_allclose(mdp.kernel.sum(-1), 1, rtol=1e-15)
    assert np.shares_memory(mdp.kernel[0], mdp.kernel[3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": KERNEL * [[[1]], [[0.9]]]}, r"kernel\[1, 0\] sums to 0.9, not 1"),
        ({"kernel": KERNEL + np.array([1, -1])}, "cannot be negative"),
        ({"kernel": KERNEL * np.nan}, "finite"),
        ({"kernel": np.full((3, 2, 2), 0.5)}, r"must be \[S, A, S\]"),
        ({"kernel": np.full((5, 2, 3, 2), 0.5)}, r"needs \(2, 3, 2\) or \(4, 2, 3, 2\)"),
        ({"kernel": KERNEL[:, :1]}, "actions must be"),
        ({"reward": np.zeros((3, 2))}, r"reward has shape \(3, 2\)"),
        ({"start": [0.5, 0.6]}, "start sums to 1.1"),
        ({"start": None}, "lacks start"),
        ({"start": np.array([{}, {}])}, "type object"),
        ({"horizon": None}, "--horizon"),
        ({"horizon": 1001}, "from 1 to 1,000"),
        ({"horizon": [1, 2]}, "one number"),
        ({"temperature": 0}, "temperature must be"),
        ({"version": 2}, "version 2"),
        ({"rewards": 1}, "Did you mean 'reward'"),
        ({"features": np.arange(12).reshape(2, 3, 2, 1)}, "not linear in features"),
        ({"features": np.full((2, 3, 2, 1), 0.1)}, "multiply features by 5"),
        ({"features": np.ones((2, 3, 4))}, "features has shape"),
        ({"reward_features": np.ones((2, 3, 4))}, "norm of 2"),
        ({"behaviour": np.ones((2, 3))}, r"behaviour\[0\] sums to 3"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_mdp(written(tmp_path, **changes))


def test_an_oversized_array_is_refused_from_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "mdp.npz", "w") as archive, archive.open("kernel.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**5,) * 3})
    with pytest.raises(InputError, match="the limit is 50,000,000"):
        load_mdp(tmp_path / "mdp.npz")


@given(st.floats(0, 1, exclude_max=True), st.binary(max_size=8), st.sampled_from([np.savez, np.savez_compressed]))
def test_a_damaged_file_is_refused_or_unharmed(tmp_path_factory, place, noise, save):
    save(buffer := io.BytesIO(), **GOOD)
    data, path = buffer.getvalue(), tmp_path_factory.getbasetemp() / "damaged.npz"
    at = int(place * len(data))
    path.write_bytes(data[:at] + (noise and noise + data[at + len(noise) :]))
    try:
        mdp = load_mdp(path)
    except InputError:
        return
    assert (mdp.kernel == KERNEL).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: benchmarks.random(states=100_000, horizon=1), "kernel has .* the limit is 50,000,000"),
        (lambda: benchmarks.random(states=1000, horizon=1000), "the limit is 2,000,000"),
        (lambda: LinearMdp.of(benchmarks.random(states=30)), "dimension 3,600"),
        (lambda: Tabular(demos=0), "demos must be"),
        (lambda: Tabular(iterations=2.5), "iterations must be"),
        (lambda: Tabular(draws=10**6), "100,000"),
        (lambda: Tabular(smoothing=0), "smoothing must be"),
        (lambda: Tabular(step_size="fast"), "standard or paper"),
        (lambda: Tabular(control="no"), "true or false"),
        (lambda: Ogapi(bonus=float("nan")), "bonus must be"),
        (lambda: Pgapi(behaviour="unifrom"), "Did you mean 'uniform'"),
    ],
)
def test_sizes_and_settings_past_their_limits_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
