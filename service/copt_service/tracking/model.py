"""A policy as an MLflow model: a traced graph with no pickle, which needs neither Ray nor this package to load."""

import inspect
import json
import re
from dataclasses import asdict
from pathlib import Path
from zlib import crc32

import mlflow.pytorch
import numpy as np
import torch
from mlflow.models import Model, ModelSignature, infer_signature
from mlflow.types import ParamSchema, ParamSpec

from copt import errors, spaces
from copt.core import memory
from copt.core.policy import Policy
from copt_service.tracking import model_loader

CODE = "code"


def save_model(policy_folder: Path, folder: Path) -> None:
    """Write a model whose `predict` takes what `Policy.act` takes."""
    policy = Policy.load(policy_folder)
    history = policy.architecture.window
    # With one row, tracing would fix the batch size at 1.
    obs = np.zeros((2, *([history] if history > 1 else []), policy.spaces.row_dim), np.float32)
    mlflow.pytorch.save_model(
        policy,
        str(folder),
        input_example=obs,
        signature=infer_signature(obs),
        pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}"],  # inferring them takes seconds
        serialization_format="pt2",
    )
    description = policy.description() | {"spaces": asdict(policy.spaces)}
    (folder / model_loader.DESCRIPTION).write_text(json.dumps(description, indent=2))

    # MLflow's own loader for torch takes only float32 arrays, and an input schema would refuse all else.
    model = Model.load(folder)
    outputs = infer_signature(policy.act(np.zeros((2, policy.spaces.row_dim)))).inputs
    model.signature = ModelSignature(outputs=outputs, params=ParamSchema([ParamSpec("reset", "boolean", False)]))
    model.saved_input_example_info = None  # type: ignore[assignment]
    for example in folder.glob("*input_example.json"):
        example.unlink()
    flavor = model.flavors[mlflow.pyfunc.FLAVOR_NAME]
    flavor |= {"loader_module": f"{_copy_loader(folder / CODE)}.model_loader", "code": CODE}
    for key in "data", "config", "pickle_module_name":
        flavor.pop(key, None)
    model.save(folder / "MLmodel")


def _copy_loader(folder: Path) -> str:
    """Write the loader as a package, named after its text so that models of several releases can load at once."""
    sources = {
        Path(inspect.getfile(module)).name: re.sub(
            r"(?m)^from copt[\w.]*\.(\w+) ", r"from .\1 ", inspect.getsource(module)
        )
        for module in (errors, spaces, memory, model_loader)
    }
    package = folder / f"copt_model_{crc32(''.join(sources.values()).encode()):08x}"
    package.mkdir(parents=True)
    for name, text in (sources | {"__init__.py": ""}).items():
        (package / name).write_text(text, encoding="utf-8")
    return package.name
