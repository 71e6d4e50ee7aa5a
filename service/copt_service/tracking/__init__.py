"""All MLflow calls. Importing this package does not import MLflow."""

from copt_service.tracking.store import open_client, tracking_uri
from copt_service.tracking.tracker import Tracker

__all__ = ["Tracker", "open_client", "tracking_uri"]
