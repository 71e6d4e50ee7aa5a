"""`copt bench` works, the benchmarks import, and their files hold what they should."""

import json
import os
from importlib import import_module

import numpy as np
import pytest

from benchmarks.__main__ import names
from benchmarks.demo_files import EVEN_ONLY, WRITERS, random_episodes
from copt.demos.readers import read_demos
from copt_service.cli import main


@pytest.mark.parametrize("name", WRITERS)
def test_each_file_reads_back(tmp_path, name):
    data = random_episodes(70, 30, uneven=name not in EVEN_ONLY)
    WRITERS[name](tmp_path / "demos", data)
    for read, written in zip(read_demos(tmp_path / "demos").episodes, data, strict=True):
        np.testing.assert_array_equal(read.action, written.action)
        np.testing.assert_array_equal(read.obs, written.obs[: max(len(read.obs), len(read.action))])


def test_copt_bench_times_training(capsys):
    assert main(["bench", "sqil", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["machine"]["cores"] == os.cpu_count()
    rates = figures["training"]["sqil"]
    assert rates["steps_per_s"] * 60 * rates["minutes_for_50000_steps"] == pytest.approx(50_000)


@pytest.mark.parametrize(("name", "message"), [("bc", "takes no steps"), ("demos", "python -m benchmarks")])
def test_copt_bench_refuses_what_it_cannot_time(capsys, name, message):
    assert main(["bench", name]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", names())
def test_each_benchmark_imports(name):
    assert callable(import_module(f"benchmarks.{name}").measure)
