"""A policy as an ONNX model, which runs with no part of this package."""

import json
import logging
import warnings
from dataclasses import asdict

import onnx
import torch

from copt.core.policy import Policy

OPSET = 18


def to_onnx(policy: Policy) -> bytes:
    """One input `obs` of raw observations and one output `action`, both of any batch size."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that it did not find
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            policy,
            (torch.zeros(2, policy.spaces.obs_dim),),  # an example of one row would fix the batch size
            input_names=["obs"],
            output_names=["action"],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for part in model.graph, *model.graph.node:
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    onnx.helper.set_model_props(model, {"copt": json.dumps({**policy.info, "spaces": asdict(policy.spaces)})})
    return model.SerializeToString()
