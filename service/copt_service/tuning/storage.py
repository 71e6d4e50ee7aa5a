"""Places that every node can read and write, with no disk shared between nodes. A write is all or nothing."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from copt.errors import InputError
from copt.files import write_atomic
from copt_service.output import check_creatable


def _this_node() -> str | None:
    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else None


def _names(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)


@dataclass(frozen=True)
class Folder:
    """A folder on the node that made this object. Other nodes reach it through a Ray task pinned there."""

    path: Path
    node: str | None = field(default_factory=_this_node)

    def write(self, name: str, data: bytes) -> None:
        self._there(write_atomic, self.path / name, data)

    def append(self, name: str, data: bytes) -> None:
        self._there(_append, self.path / name, data)

    def read(self, name: str) -> bytes:
        return self._there(Path.read_bytes, self.path / name)

    def names(self, folder: str) -> list[str]:
        return self._there(_names, self.path / folder)

    def delete(self, name: str) -> None:
        self._there(Path.unlink, self.path / name, True)

    @property
    def is_here(self) -> bool:
        """Whether this process runs on the folder's node."""
        return self.node is None or self.node == _this_node()

    def _there(self, function: Any, *args: Any) -> Any:
        if self.node is None or self.is_here:
            return function(*args)
        pinned = NodeAffinitySchedulingStrategy(self.node, soft=False)
        return ray.get(_call.options(scheduling_strategy=pinned).remote(function, *args))

    def __str__(self) -> str:
        return str(self.path)


@ray.remote(num_cpus=0)
def _call(function: Any, *args: Any) -> Any:
    return function(*args)


@dataclass(frozen=True)
class Bucket:
    """Objects under a prefix in S3 or a store like it, which each node reaches directly."""

    bucket: str
    prefix: str
    endpoint: str | None = field(
        default_factory=lambda: os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("MLFLOW_S3_ENDPOINT_URL")
    )

    def write(self, name: str, data: bytes) -> None:
        self._client().upload_fileobj(io.BytesIO(data), self.bucket, f"{self.prefix}/{name}")

    def read(self, name: str) -> bytes:
        return self._client().get_object(Bucket=self.bucket, Key=f"{self.prefix}/{name}")["Body"].read()

    def names(self, folder: str) -> list[str]:
        prefix = f"{self.prefix}/{folder}/"
        pages = self._client().get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return sorted(item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", []))

    def delete(self, name: str) -> None:
        self._client().delete_object(Bucket=self.bucket, Key=f"{self.prefix}/{name}")

    def _client(self) -> Any:
        # Without credentials, boto3 would ask a cloud metadata address. Set this to "false" to use an instance role.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        import boto3
        from botocore.config import Config

        config = Config(connect_timeout=2, retries={"mode": "standard", "total_max_attempts": 3})
        return boto3.client("s3", endpoint_url=self.endpoint, config=config)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"


Store = Folder | Bucket


def open_store(address: str, folder: str) -> Store:
    """`folder` under a path or an `s3://` address."""
    scheme, is_url, rest = address.partition("://")
    if not is_url:
        return Folder(Path(address, folder))
    bucket, _, prefix = rest.partition("/")
    if scheme.lower() != "s3" or not bucket or "@" in bucket:
        raise InputError("checkpoints.path must be a folder or s3://BUCKET/PREFIX, with no login in it.")
    return Bucket(bucket, f"{prefix.strip('/')}/{folder}".lstrip("/"))


def check_writable(store: Store, *, dry: bool = False) -> None:
    """Refuse a store that takes no checkpoints. A `dry` check writes nothing, so of a bucket it only reads."""
    if dry and isinstance(store, Folder):
        return check_creatable(store.path, "Check checkpoints.path")
    try:
        if dry:
            store.names("probe")
        else:
            store.write("probe", b"copt")
            store.delete("probe")
    except Exception as error:  # the file system's, or any of boto3's many
        fix = (
            "the bucket, AWS_ENDPOINT_URL and the AWS credentials" if isinstance(store, Bucket) else "checkpoints.path"
        )
        raise InputError(f"Cannot write checkpoints to {store}: {error}. Check {fix}.") from None
