"""Compiled updates against plain ones, on a GPU too where there is one."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from zlib import crc32

import numpy as np
import pytest
import torch
from filelock import FileLock
from fixed_rounds import SPACES, fragment
from toy_tasks import tiny

from copt.core import devices, kernels, optimisers
from copt.core.agent import Agent, Run
from copt.core.batch import Rows
from copt.core.draws import Draws
from copt.core.kernels import CACHE_VARIABLE, Kernel, can_compile
from copt.core.programs import fast_maths

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_compiler = pytest.mark.skipif(not can_compile(DEVICE), reason="needs a C++ compiler")


def updated(name, compile, *, demos=40, env_steps=80, seed=0, device=DEVICE, prepare=lambda agent: None, **settings):
    """Two runs after 8 updates on fixed rows."""
    spaces, rng = SPACES["box"], np.random.default_rng(0)
    runs = [Run(tiny(name, **settings), seed), Run(tiny(name, **settings | {"actor_rate": 3e-4}), seed + 1)]
    agent = Agent(runs, spaces, fragment(rng, spaces, demos, 0), env_steps=env_steps, device=device, compile=compile)
    agent.capture &= bool(compile)
    prepare(agent)
    agent.replay.add(Rows.join([fragment(rng, spaces, 30, run) for run in range(2)]))
    agent.update(8 // agent.period)
    return agent


def assert_same_updates(fast, plain):
    """Adam turns rounding in a gradient near zero into a whole step, so one weight in a hundred may differ by more."""
    ours, theirs = fast.state(), plain.state()
    close = 2e-5 if DEVICE.type == "cpu" else 1e-3
    for network, _ in plain.nets.named_children():
        errors = np.concatenate([abs(ours[key] - theirs[key]).ravel() for key in ours if f"nets.{network}." in key])
        assert np.quantile(errors, 0.99) < close and errors.max() < 5e-3, network
    for step, loss in plain.losses.items():
        torch.testing.assert_close(fast.losses[step], loss, rtol=50 * close, atol=50 * close)


@needs_compiler
def test_compiled_updates_with_a_reward_and_a_gradient_penalty_match_the_plain_ones():
    assert_same_updates(updated("copt-ail", True), updated("copt-ail", False))


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("name", ["copt-ail", "ppil"])
def test_they_match_with_history_and_chunks_too(name):
    assert_same_updates(*(updated(name, compile, history=2, chunk=2) for compile in (True, False)))


SEARCH = """
from torch._dynamo.utils import counters
import numpy as np
from test_kernels import assert_same_updates, updated

for i, (rate, gamma) in enumerate(np.random.default_rng(0).uniform((1e-4, 0.9), (3e-3, 0.999), (16, 2)).tolist()):
    options = {"demos": 50 + 7 * i, "env_steps": 500 * (i + 1), "seed": i, "gamma": gamma}
    options |= {"critic_rate": rate, "actor_rate": rate / 2, "discriminator_rate": rate / 3}
    assert_same_updates(*(updated("copt-ail", compile, **options) for compile in (True, False)))
print(counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])
"""


@needs_compiler
@pytest.mark.slow
def test_a_search_over_rates_gamma_budgets_and_demonstrations_in_a_later_process_compiles_nothing_again():
    updated("copt-ail", True)
    folder = Path(__file__).parent
    script = f"import sys; sys.path[:0] = {[str(folder), str(folder.parent)]}\n{SEARCH}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["0", str(16 * 6)], done.stderr


@needs_compiler
@pytest.mark.parametrize(
    ("name", "apart"), [("copt-ail", True), pytest.param("hype-paper", False, marks=pytest.mark.slow)]
)
def test_a_second_core_changes_no_result(name, apart):
    """HyPE's batches depend on the count of updates, so they must not be drawn ahead."""
    alone, helped = (
        updated(name, True, device="cpu", prepare=lambda agent, spare=spare: setattr(agent, "spare_core", spare))
        for spare in (False, True)
    )
    np.testing.assert_equal(helped.state(), alone.state())
    assert helped.progress().concurrent and helped._update_loop.threaded == apart


@needs_compiler
@pytest.mark.slow
def test_a_helper_compiles_what_the_learner_then_finds_in_the_cache(tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    def clone_beside_a_helper(agent):
        agent.cores, agent.spare_core = 2, True
        agent.pretrain()
        [helper] = multiprocessing.active_children()
        helper.join()

    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    counters.clear()
    helped = updated("sqil", True, device="cpu", prepare=clone_beside_a_helper)
    assert (counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"]) == (0, 4)
    np.testing.assert_equal(helped.state(), updated("sqil", True, device="cpu", prepare=Agent.pretrain).state())


@pytest.mark.parametrize(("process", "expected"), [("MainProcess", ["c", "a", "b"]), (kernels.HELPER, ["a", "c"])])
def test_a_kernel_that_another_process_holds_is_left_for_last_and_not_waited_for_for_ever(
    process, expected, tmp_path, monkeypatch
):
    compiled = []
    fakes = [SimpleNamespace(graph=SimpleNamespace(code=n), compile=partial(compiled.append, n)) for n in "abc"]
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(kernels, "PATIENCE_S", 0.05)
    monkeypatch.setattr(multiprocessing.current_process(), "name", process)
    with FileLock(tmp_path / "locks" / f"copt-{crc32(b'b'):08x}"), ThreadPoolExecutor(1) as other:
        other.submit(kernels.compile_all, fakes).result()
    assert compiled == expected


def test_an_automatic_compilation_that_fails_half_way_falls_back_with_a_notice(monkeypatch):
    def compile_all_but_the_critic(kernel):
        if getattr(kernel.function.args[0], "name", "") == "critic":
            raise RuntimeError("C++ compile error\n\nmain.cpp:1:10: fatal error: Python.h: No such file or directory")
        kernel._compiled = lambda pool, *inputs: kernel.function(Draws(pool), *inputs)

    monkeypatch.setattr(Kernel, "compile", compile_all_but_the_critic)
    fallen = updated("dac", "auto", device="cpu")
    np.testing.assert_equal(fallen.state(), updated("dac", False, device="cpu").state())
    [notice] = fallen.progress().notices
    assert "python3-dev" in notice
    with pytest.raises(RuntimeError, match="Set compile to false"):
        updated("dac", True, device="cpu")


def test_updates_go_on_without_torchs_private_names(monkeypatch):
    expected = updated("sqil", False)
    monkeypatch.setattr(optimisers, "FUSED_ADAM", None)
    monkeypatch.setitem(sys.modules, "torch._inductor.runtime.cache_dir_utils", None)
    agent = updated("sqil", "auto")
    assert_same_updates(agent, expected)
    assert "ModuleNotFoundError" in agent.notices[0]


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_a_precision_that_the_user_has_set_is_kept(precision):
    matmul = torch.backends.cuda.matmul
    if not hasattr(matmul, "fp32_precision"):
        pytest.skip("this torch has only the old switch")
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        with fast_maths():
            assert matmul.allow_tf32
        assert matmul.fp32_precision == precision
    finally:
        matmul.fp32_precision = before


def test_a_gpu_that_is_listed_but_cannot_run_a_kernel_is_not_chosen(monkeypatch):
    def no_kernel(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nAdvice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert devices.best_device() == "cpu"
    assert devices.gpu_problem().endswith("no kernel image is available for execution on the device.")
