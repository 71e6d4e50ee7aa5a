"""A network on disk: NAME.safetensors beside a versioned NAME.json. Loading runs no code from either."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from copt import migrations
from copt.errors import InputError
from copt.files import write_atomic

VERSION = 2
VISION = "vision."
MAX_DESCRIPTION_BYTES = 4 << 20

Network = TypeVar("Network", bound=nn.Module)
Weights = dict[str, np.ndarray]
"""A network's state as arrays, as it travels between processes."""


def load_weights(network: nn.Module, weights: Weights) -> None:
    """Copy `weights` into `network`, in place."""
    network.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})


def load_actor(actor: nn.Module, vision: nn.Module | None, weights: Weights) -> None:
    """An actor's weights travel with those of the cameras that it reads, whose names start with `VISION`."""
    load_weights(actor, {key: value for key, value in weights.items() if not key.startswith(VISION)})
    if vision:
        load_weights(vision, {key.removeprefix(VISION): weights[key] for key in weights if key.startswith(VISION)})


def save_network(network: nn.Module, description: dict[str, Any], folder: Path, name: str) -> None:
    """Write the weights as float32, and then the description."""
    weights = {key: value.float().contiguous() for key, value in network.state_dict().items()}
    write_atomic(folder / f"{name}.safetensors", save(weights))
    write_atomic(folder / f"{name}.json", json.dumps({"version": VERSION, **description}, indent=2).encode())


def load_network(path: Path, name: str, build: Callable[[dict[str, Any]], Network]) -> Network:
    """`path` is the folder or a file in it; `build` makes the empty network from its description."""
    folder = path.parent if path.is_file() else path
    source = folder / f"{name}.json"
    if not source.is_file():
        raise InputError(f"{path} holds no {name}.json. Give the folder that results.json names as a run's `policy`.")
    if source.stat().st_size > MAX_DESCRIPTION_BYTES:
        raise InputError(f"{source} is over {MAX_DESCRIPTION_BYTES >> 20} MiB, so it does not describe a {name}.")
    try:
        description = json.loads(source.read_bytes())
        if description["version"] not in (1, VERSION):
            raise InputError(f"{source} has format version {description['version']}; upgrade copt to read it.")
        weights = load_file(folder / f"{name}.safetensors")
        if description["version"] == 1:
            description, weights = migrations.network_from_version_1(description, weights)
        with torch.device("meta"):  # sizes in the description must match the weights before memory is spent on them
            shapes = {key: value.shape for key, value in build(description).state_dict().items()}
        if shapes != {key: value.shape for key, value in weights.items()}:
            raise ValueError("the weights do not match the description")
        network = build(description)
        network.load_state_dict(weights)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"The {name} in {folder} is damaged ({error!r}). Copy the whole folder again.") from error
    return network.requires_grad_(False).eval()
