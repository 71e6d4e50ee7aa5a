"""Ray's Jobs API, with its failures put in our words."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from unittest.mock import patch
from urllib.parse import urlsplit

from copt.errors import InputError
from copt.redaction import redact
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
                with patch.dict(os.environ, RAY_API_SERVER_ADDRESS=self._url.geturl()):
                    self._client = JobSubmissionClient(headers=dict(self._headers))
            yield self._client
        except AuthenticationError:
            what = "refused the token" if self._headers["Authorization"] else "needs a token"
            raise InputError(f"Ray at {self.address} {what}. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH.") from None
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"No usable answer from Ray's Jobs API at {self.address}: {redact(str(error))[:300].rstrip('.')}. "
                "Check --address; `copt serve` starts a cluster."
            ) from None

    def advertised_mlflow(self) -> str | None:
        """The MLflow server on the head's host, if the head carries the label that gives its port."""
        import requests

        with self.calling():
            query = {"detail": "1", "filter_keys": "is_head_node", "filter_predicates": "=", "filter_values": "True"}
            reply = requests.get(f"{self._url.geturl()}/api/v0/nodes", query, headers=self._headers, timeout=60)
        heads = reply.json()["data"]["result"]["result"] if reply.ok else []
        port = next(filter(None, (node["labels"].get(MLFLOW_PORT_LABEL) for node in heads)), None)
        return f"{self._url.scheme}://{self._url.hostname}:{int(port)}" if port else None
