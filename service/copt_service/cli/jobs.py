"""`copt jobs`: follow and control submitted experiments."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from copt_service.jobs import Jobs


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("jobs", help="list, follow, stop, resume, fetch and delete submitted experiments")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    added = {}
    for name, handler, summary in (
        ("list", _list, "show the cluster's jobs"),
        ("logs", _logs, "print a job's log"),
        ("stop", _stop, "stop a job with a last checkpoint"),
        ("resume", _resume, "carry on after a stop or a crash, or to a larger budget"),
        ("fetch", _fetch, "bring a job's output folder here"),
        ("delete", _delete, "delete a job's files and checkpoints; its curves stay in MLflow"),
    ):
        added[name] = action = actions.add_parser(name, help=summary, description=summary)
        if name != "list":
            action.add_argument("job", metavar="JOB", help="the id that `copt submit` printed")
        add_cluster_options(action, launches=name in ("resume", "delete"))
        action.set_defaults(handler=handler)
    added["list"].add_argument("--json", action="store_true", help="print one JSON document")
    add_follow_option(added["logs"])
    add_follow_option(added["resume"])
    added["resume"].add_argument("overrides", nargs="*", metavar="key=value", help="for example env_steps=100000")
    added["fetch"].add_argument("--out", type=Path, metavar="DIR", help="a new folder (default: copt-runs/JOB)")


def add_cluster_options(parser: argparse.ArgumentParser, *, launches: bool) -> None:
    parser.add_argument(
        "--address", metavar="URL", help="Ray's Jobs API (default: $RAY_API_SERVER_ADDRESS, else http://127.0.0.1:8265)"
    )
    parser.add_argument(
        "--tracking-uri", metavar="URL", help="the MLflow server (default: the head's own, else $MLFLOW_TRACKING_URI)"
    )
    parser.set_defaults(cluster_tracking_uri=None, pass_env=[])
    if launches:
        parser.add_argument("--cluster-tracking-uri", metavar="URL", help="the same server, as the head reaches it")
        parser.add_argument("--pass-env", action="append", metavar="NAME", help="a variable that the job inherits")


def add_follow_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f", "--follow", action="store_true", help="print the log until the job ends; Ctrl-C leaves it running"
    )


def open_jobs(args: argparse.Namespace) -> "Jobs":
    from copt_service.jobs import Jobs

    return Jobs(
        args.address,
        tracking_uri=args.tracking_uri,
        cluster_tracking_uri=args.cluster_tracking_uri,
        pass_env=args.pass_env,
    )


def announce(jobs: "Jobs", job_id: str, follow: bool) -> int:
    """Print the id alone on standard output, so that a script can keep it, and what to do next on standard error."""
    from copt.redaction import redact

    print(job_id, flush=True)
    where = f"{job_id} --address {jobs.address}"
    print(
        f"MLflow:  {redact(jobs.tracking_uri)}\nFollow:  copt jobs logs -f {where}\nResults: copt jobs fetch {where}",
        file=sys.stderr,
    )
    if link := jobs.link(job_id):
        print(f"Runs:    {link}", file=sys.stderr)
    return _follow(jobs, job_id) if follow else 0


def _follow(jobs: "Jobs", job_id: str) -> int:
    for text in jobs.follow(job_id):
        print(text, end="", flush=True)
    status = jobs.get(job_id).status
    print(f"{job_id}: {status}", file=sys.stderr)
    return 0 if status == "finished" else 1


def _list(args: argparse.Namespace) -> None:
    jobs = open_jobs(args).list()
    if args.json:
        print(json.dumps({"jobs": [asdict(job) for job in jobs]}))
        return
    width = max([3, *(len(job.id) for job in jobs)])
    print(f"{'JOB':{width}}  {'STATUS':8}  {'STARTED':16}  NAME")
    for job in jobs:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.started_s))
        print(f"{job.id:{width}}  {job.status:8}  {started}  {job.name if job.name.isprintable() else repr(job.name)}")


def _logs(args: argparse.Namespace) -> int:
    if args.follow:
        return _follow(open_jobs(args), args.job)
    print(open_jobs(args).logs(args.job), end="")
    return 0


def _stop(args: argparse.Namespace) -> None:
    print(f"{args.job}: {open_jobs(args).stop(args.job).status}")


def _resume(args: argparse.Namespace) -> int:
    jobs = open_jobs(args)
    return announce(jobs, jobs.resume(args.job, args.overrides), args.follow)


def _fetch(args: argparse.Namespace) -> None:
    print(open_jobs(args).fetch(args.job, args.out))


def _delete(args: argparse.Namespace) -> None:
    open_jobs(args).delete(args.job)
    print(f"{args.job}: deleted")
