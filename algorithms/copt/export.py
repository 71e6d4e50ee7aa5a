"""A policy as an ONNX model, which runs with no part of this package."""

import json
import logging
import warnings
from dataclasses import asdict

import onnx
import torch
from torch import Tensor, nn

from copt.core.policy import Policy
from copt.errors import InputError
from copt.redaction import masked
from copt.spaces import Part

OPSET = 18
OUTPUT = "action"


class _FromParts(nn.Module):
    """The policy behind `Spaces.pack`, in operations that ONNX has. It takes the parts that the policy may read."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, values: list[Tensor]) -> Tensor:
        spaces, columns = self.policy.spaces, {}
        for part, value in zip(spaces.policy_parts, values, strict=True):
            if part.is_image and part.channels_first:
                value = value.movedim(-3, -1)
            flat = value[..., None].flatten(value.ndim - len(part.shape)).float()
            if part.choices:
                entry, level = part.one_hot()
                flat = (flat.index_select(-1, torch.tensor(entry.tolist())) == torch.tensor(level.tolist())).float()
            columns[part.name] = flat
        for part in spaces.all_parts:
            if part.name in spaces.hidden:
                columns[part.name] = flat.new_zeros(*flat.shape[:-1], part.width)
        return self.policy(torch.cat([columns[part.name] for part in spaces.all_parts], -1))


def to_onnx(policy: Policy, *, parts: bool = False, float32: bool = False) -> bytes:
    """One input `obs` of packed observations, or with `parts` one input for each part; and one output `action`.

    A policy with images or `policy_keys` always has an input for each part that it reads, in the part's own type and
    shape. The model keeps no state. After the batch, its inputs have an axis for the observations that the policy
    remembers and its output one for its chunk, unless these are 1. With `float32` it neither takes nor computes in
    float64.
    """
    spaces, history = policy.spaces, policy.architecture.window
    parts = parts or bool(spaces.images or spaces.hidden)
    if parts and not spaces.all_parts:
        raise InputError("This policy was saved without the names of its observation's parts. Export it without them.")
    if float32:
        policy, wide = Policy(policy.architecture, policy.info).float(), policy
        policy.load_state_dict(wide.state_dict())
    inputs = spaces.policy_parts if parts else (Part(shape=(spaces.obs_dim,)),)
    leading = (2, history) if history > 1 else (2,)  # an example of one row would fix the batch size
    examples = [
        torch.zeros(
            *leading,
            *part.shape,
            dtype=getattr(torch, part.dtype.replace("float64", "float32") if float32 else part.dtype),
        )
        for part in inputs
    ]
    sizes = [{0: "batch"} for _ in inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that it did not find
    with warnings.catch_warnings(action="ignore"):  # of deprecations inside torch, and that inputs share an axis
        program = torch.onnx.export(
            _FromParts(policy).eval() if parts else policy,
            (examples if parts else examples[0],),
            output_names=[OUTPUT],
            dynamic_shapes=(sizes if parts else sizes[0],),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    _name_inputs(model.graph, [f"obs/{OUTPUT}" if part.name == OUTPUT else part.name or "obs" for part in inputs])
    for item in model.graph, *model.graph.node:
        item.ClearField("metadata_props")  # stack traces, with this machine's paths
    description = masked(policy.info) | {"spaces": asdict(spaces)} | policy.description()
    onnx.helper.set_model_props(model, {"copt": json.dumps(description)})
    return model.SerializeToString()


def _name_inputs(graph: onnx.GraphProto, names: list[str]) -> None:
    """A part may have the name that the exporter gave to a value inside the graph, which then has to give way."""
    renamed = {name: f"inner/{name}" for name in names} | {
        old.name: new for old, new in zip(graph.input, names, strict=True)
    }
    for value in *graph.input, *graph.value_info, *graph.initializer:
        value.name = renamed.get(value.name, value.name)
    for node in graph.node:
        for ends in node.input, node.output:
            ends[:] = [renamed.get(name, name) for name in ends]


def signature(model: bytes) -> str:
    """A model's inputs and output in a line, such as `obs float32 [batch, 3] -> action float32 [batch, 1]`."""

    def describe(value: onnx.ValueInfoProto) -> str:
        tensor = value.type.tensor_type
        shape = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
        return f"{value.name} {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]"

    graph = onnx.load_from_string(model).graph
    return f"{', '.join(map(describe, graph.input))} -> {describe(graph.output[0])}"
