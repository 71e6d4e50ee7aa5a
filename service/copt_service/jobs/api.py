"""Ray's Jobs API, with its failures put in our words."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from copt.errors import InputError
from copt.redaction import redact
from copt.rllib.embedded import environment
from copt_service.serving.ray_node import MLFLOW_PORT_LABEL
from copt_service.serving.tokens import token_for

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient


class JobsApi:
    """One cluster's API server. `with api.calling() as ray:` gives Ray's own client."""

    def __init__(self, address: str, token: str | None) -> None:
        try:
            self._url = urlsplit(address.rstrip("/") if "://" in address else f"http://{address.rstrip('/')}")
            token = token or token_for(self._url.hostname, self._url.port)
            if self._url.scheme not in ("http", "https") or not self._url.hostname:
                raise ValueError
        except InputError:
            raise
        except ValueError:
            raise InputError(f"{redact(address)!r} is not an address such as http://127.0.0.1:8265.") from None
        if token and not (token.isascii() and token.isprintable()):
            raise InputError("The token holds characters that HTTP cannot carry. Check RAY_AUTH_TOKEN.")
        self.address = redact(self._url.geturl())
        self._headers = {"Authorization": f"Bearer {token}" if token else ""}
        self._client: JobSubmissionClient | None = None

    @contextmanager
    def calling(self) -> Iterator["JobSubmissionClient"]:
        from ray.exceptions import AuthenticationError
        from ray.job_submission import JobSubmissionClient

        try:
            if not self._client:
                logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
                # Ray lets this variable, and then RAY_ADDRESS, overrule the address that it is given.
                with environment({"RAY_API_SERVER_ADDRESS": self._url.geturl()}):
                    self._client = JobSubmissionClient(headers=dict(self._headers))
            yield self._client
        except AuthenticationError:
            what = "refused the token" if self._headers["Authorization"] else "needs a token"
            raise InputError(f"Ray at {self.address} {what}. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH.") from None
        except (OSError, RuntimeError) as error:
            if "already exists. Please use a different submission_id" in str(error):
                raise InputError("Another command has just started this job. See `copt jobs list`.") from None
            raise InputError(
                f"No usable answer from Ray's Jobs API at {self.address}: {redact(str(error))[:300].rstrip('.')}. "
                "Check --address; `copt serve` starts a cluster."
            ) from None

    def advertised_mlflow(self) -> str | None:
        """The MLflow server on the head's host, if the head carries the label that gives its port."""
        heads = self._state("nodes", "is_head_node", "True") or []
        port = next(filter(None, (node["labels"].get(MLFLOW_PORT_LABEL) for node in heads)), None)
        return f"{self._url.scheme}://{self._url.hostname}:{int(port)}" if port else None

    def is_waiting(self, ray_job_id: str | None) -> bool:
        """Whether the driver with this id has no trial that holds resources, and is not past its last trial."""
        groups = self._state("placement_groups", "creator_job_id", ray_job_id) if ray_job_id else []
        if groups is None:
            return False
        states = {group["state"] for group in groups}
        return "CREATED" not in states and states != {"REMOVED"}

    def _state(self, kind: str, key: str, value: str) -> list[dict[str, Any]] | None:
        """The entries of Ray's state API with this value, or None if it does not list them."""
        import requests

        query = {"detail": "1", "limit": "10000", "filter_keys": key, "filter_predicates": "=", "filter_values": value}
        with self.calling():
            reply = requests.get(f"{self._url.geturl()}/api/v0/{kind}", query, headers=self._headers, timeout=60)
        return reply.json()["data"]["result"]["result"] if reply.ok else None
