"""The checkpoint format: safetensors holding arrays and versioned JSON, then a CRC-32. Loading runs no code."""

import json
from typing import Any
from zlib import crc32

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from copt.core.agent import Weights
from copt.errors import InputError

VERSION = 1
FACTS = "facts.json"
CHECKSUM_BYTES = 4


def pack(facts: dict[str, Any], groups: dict[str, Weights]) -> bytes:
    arrays = {
        f"{group}/{key}": np.require(x, requirements="C") for group, xs in groups.items() for key, x in xs.items()
    }
    text = json.dumps({"version": VERSION, **facts}).encode()
    body = save(arrays | {FACTS: np.frombuffer(text, np.uint8)})
    return body + crc32(body).to_bytes(CHECKSUM_BYTES)


def unpack(data: bytes) -> tuple[dict[str, Any], dict[str, Weights]]:
    body = data[:-CHECKSUM_BYTES]
    try:
        if crc32(body).to_bytes(CHECKSUM_BYTES) != data[-CHECKSUM_BYTES:]:
            raise ValueError("its checksum is wrong")
        arrays = load(body)
        facts = json.loads(arrays.pop(FACTS).tobytes())
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"The checkpoint is damaged ({error}). Use an earlier one.") from error
    if facts["version"] != VERSION:
        raise InputError(f"The checkpoint has format version {facts['version']}; upgrade copt to read it.")
    groups: dict[str, Weights] = {}
    for name, array in arrays.items():
        group, key = name.split("/", 1)
        groups.setdefault(group, {})[key] = array
    return facts, groups
