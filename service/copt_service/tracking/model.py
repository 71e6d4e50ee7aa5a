"""A policy as an MLflow model: a traced graph with no pickle, which needs neither Ray nor this package to load."""

from pathlib import Path

import mlflow.pytorch
import numpy as np
import torch
from mlflow.models import infer_signature

from copt.core.policy import Policy


def save_model(policy_folder: Path, folder: Path) -> None:
    policy = Policy.load(policy_folder)
    obs = np.zeros((2, policy.spaces.obs_dim), np.float32)  # with one row, tracing would fix the batch size at 1
    mlflow.pytorch.save_model(
        policy,
        str(folder),
        input_example=obs,
        signature=infer_signature(obs, policy.act(obs)),
        pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}"],  # inferring them takes seconds
        serialization_format="pt2",
    )
