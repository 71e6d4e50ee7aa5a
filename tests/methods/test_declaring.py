"""How methods are named, sized and described, and what the package offers at its top."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from fixed_rounds import SPACES

import copt
from copt.core.settings import Size
from copt.methods import build_method, hyperparameters, names
from copt.methods.dac import Dac


@dataclass(frozen=True, kw_only=True)
class Wide(Dac):
    width: Size = 256


@pytest.fixture
def plug_ins(monkeypatch):
    module = type(sys)("plug_ins")
    module.Wide, module.big_batches = Wide, Dac(batch_size=1024)
    monkeypatch.setitem(sys.modules, "plug_ins", module)


@pytest.mark.parametrize(("name", "sizes"), [("plug_ins:Wide", (256, 128)), ("plug_ins:big_batches", (128, 1024))])
def test_a_cpu_shrinks_only_the_sizes_that_a_plug_in_has_not_chosen(plug_ins, name, sizes):
    method = build_method(name, device="cpu")
    assert (method.width, method.batch_size) == sizes
    assert build_method(name, {"width": 7}).width == 7


@pytest.mark.parametrize("name", names())
def test_every_hyperparameter_is_described(name):
    descriptions = build_method(name).descriptions()
    assert [key for key in hyperparameters(name) if not descriptions[key].endswith(".")] == []


@pytest.mark.parametrize("method", [Dac(width=4), Dac(width=4, name="my-run")])
def test_the_reward_of_a_method_that_was_constructed_directly_loads(method, tmp_path):
    reward = copt.LearnedReward(method, SPACES["box"])
    reward.nets.discriminator.layers[-1].bias += 3
    reward.save(tmp_path)
    assert copt.LearnedReward.load(tmp_path)(np.ones((1, 3)), np.ones((1, 2)), np.ones((1, 3))) == [3]


def test_the_public_names_are_documented_and_loaded_only_when_used():
    assert all(getattr(copt, name).__doc__ for name in copt.__all__)
    script = "import copt, sys; assert 'Policy' in dir(copt) and not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
