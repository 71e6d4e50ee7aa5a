"""What `copt serve`, `copt serve --join` and `copt ui` do. Each blocks until Ctrl-C or SIGTERM."""

import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from copt.errors import InputError
from copt.redaction import redact
from copt.rllib.embedded import ray_folder
from copt_service.jobs import Jobs
from copt_service.serving.mlflow_server import mlflow_server
from copt_service.serving.network import is_loopback, own_address, preferred_port, usable_port
from copt_service.serving.process import ServerFailed
from copt_service.serving.ray_node import Node
from copt_service.serving.tokens import given_token, new_secret, password_file, token_file, token_for
from copt_service.tracking.errors import describe
from copt_service.tracking.links import MLFLOW_PORT, recent_experiments, runs_page, serving
from copt_service.tracking.store import ADMIN, SQLITE, is_server, open_client, sqlite_file, tracking_uri

_SHORTEST_TOKEN = 16


def until_stopped(command: Callable[[Namespace, ExitStack, Path], None], args: Namespace) -> int:
    """Run `command`, then stop whatever it has put on the stack. Returns the exit status."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), ray_folder() as scratch, ExitStack() as stack:
            command(args, stack, scratch)
    except ServerFailed as error:
        print(f"copt: {error}", file=sys.stderr)
        return 1
    return 0


def head(args: Namespace, stack: ExitStack, scratch: Path) -> None:
    token = given_token()
    if not is_loopback(args.host) and len(token or "") < _SHORTEST_TOKEN:
        raise InputError(
            f"Ray on {args.host} needs a token. Set RAY_AUTH_TOKEN to {_SHORTEST_TOKEN} characters or more."
        )
    if args.tracking_uri and not is_server(args.tracking_uri):
        raise InputError(
            "--tracking-uri must be an MLflow server (http(s)://... or databricks). For a database use --store."
        )
    port, ray_port = usable_port(args.host, args.port, "--port"), usable_port(args.host, args.ray_port, "--ray-port")
    address, folder = own_address(args.host), args.dir.absolute()
    mlflow, mlflow_url, mlflow_port = None, args.tracking_uri, args.mlflow_port
    if not mlflow_url:
        mlflow_port = _mlflow_port(args.host, mlflow_port, "--mlflow-port")
        mlflow_url = f"http://{address}:{mlflow_port}"
        store = tracking_uri(args.store or f"{SQLITE}{folder}/mlflow.db")
        mlflow = stack.enter_context(mlflow_server(store, args.artifacts, args.host, mlflow_port, scratch))
    _make_private(folder)
    token_source = "the one you set" if token else f"in {token_file(port)}, where this user's commands find it"
    token = token or stack.enter_context(new_secret(token_file(port), token_file(ray_port)))
    job_env = {"MLFLOW_TRACKING_URI": mlflow_url, "COPT_JOBS_DIR": str(folder / "jobs")}
    node = Node(token=token, scratch=scratch, cpus=args.cpus, gpus=args.gpus)
    ray = stack.enter_context(node.head(args.host, port, ray_port, mlflow_port, job_env))
    for server in filter(None, (mlflow, ray)):
        server.wait_until_ready()
    login = f"Login:    {_login(mlflow_port)}\n" if mlflow else ""
    jobs_url = f"http://{address}:{port}"
    print(
        f"Ray Jobs: {jobs_url}\nMLflow:   {redact(mlflow_url)}\n{login}"
        f"Token:    {token_source}\nLogs:     {scratch}\n\n"
        f"Submit:       copt submit quickstart --address {jobs_url}\n"
        f"Add a worker: copt serve --join {address}:{ray_port}\nCtrl-C stops the service.",
        flush=True,
    )
    try:
        ray.watch(also=mlflow.restart_if_dead if mlflow else lambda: None)
    except KeyboardInterrupt:
        _stop_jobs(Jobs(jobs_url, token=token))


def worker(args: Namespace, stack: ExitStack, scratch: Path) -> None:
    host, _, port = args.join.rpartition(":")
    if not host or "/" in host or not port.isdigit() or int(port) >= 2**16:
        raise InputError(f"--join takes HOST:PORT, as `copt serve` prints it on the head, not {args.join!r}.")
    if not (token := token_for(host, int(port))):
        raise InputError("A worker needs the head's token. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH.")
    node = Node(token=token, scratch=scratch, cpus=args.cpus, gpus=args.gpus)
    ray = stack.enter_context(node.worker(host, int(port)))
    ray.wait_until_ready()
    print(f"Joined {args.join}. Ctrl-C stops this worker.", flush=True)
    ray.watch()


def ui(args: Namespace, stack: ExitStack, scratch: Path) -> None:
    store = tracking_uri(args.store)
    if is_server(store):
        print(f"MLflow: {redact(store)} (the store is a server, which has its own UI)")
        print(_recent_links(store, store), end="")
        return
    port = _mlflow_port(args.host, args.port, "--port")
    database = sqlite_file(store)
    note = (
        " (new and empty: runs are logged under the folder that they start in)"
        if database and not database.exists()
        else ""
    )
    mlflow = stack.enter_context(mlflow_server(store, args.artifacts, args.host, port, scratch))
    mlflow.wait_until_ready()
    address = f"http://{own_address(args.host)}:{port}"
    stack.enter_context(serving(store, address))
    print(
        f"MLflow: {address}\nLogin:  {_login(port)}\nStore:  {redact(store)}{note}\n{_recent_links(store, address)}"
        "Ctrl-C stops it.",
        flush=True,
    )
    mlflow.watch()


def _recent_links(store: str, address: str) -> str:
    """A line for each of the experiments that ran last."""
    try:
        recent = recent_experiments(open_client(store))
    except Exception as error:  # whatever a server or a database raises, the pages themselves may still work
        return f"Could not list the experiments: {describe(error)}\n"
    names = {key: name if name.isprintable() else repr(name) for key, name in recent.items()}
    return "".join(f"Runs:   {runs_page(address, key)}  ({name})\n" for key, name in names.items())


def _mlflow_port(host: str, given: int | None, option: str) -> int:
    return preferred_port(host, MLFLOW_PORT, option) if given is None else usable_port(host, given, option)


def _login(port: int) -> str:
    """What a browser needs. A password is shown on a terminal only, and so stays out of log files."""
    if not (file := password_file(port)).exists():
        return "the one you set"
    return f"{ADMIN}, with the password {file.read_text() if sys.stdout.isatty() else f'in {file}'}"


def _make_private(folder: Path) -> None:
    """Keep other accounts out of the service's files. The folder itself is left open if it holds other things too."""
    try:
        for own in (folder / "jobs", folder / "artifacts"):
            own.mkdir(parents=True, exist_ok=True)
            own.chmod(0o700)
        if all(entry.name.startswith(("jobs", "artifacts", "mlflow.db")) for entry in folder.iterdir()):
            with suppress(PermissionError):  # a mounted volume may belong to root
                folder.chmod(0o700)
        for file in folder.glob("mlflow.db*"):
            file.chmod(0o600)
    except OSError as error:
        raise InputError(f"Cannot keep the service's files in {folder}: {error.strerror}. Change --dir.") from None


def _stop_jobs(jobs: Jobs) -> None:
    running = [job.id for job in jobs.list() if not job.done]
    if running:
        print(f"Stopping {len(running)} job(s) with a last checkpoint. Ctrl-C again skips this.", flush=True)
    for job_id in running:
        jobs.stop(job_id, wait=False)
    for job_id in running:
        jobs.wait(job_id)
