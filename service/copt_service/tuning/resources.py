"""What the cluster has, what a trial takes, and whether the one holds the other."""

import logging
import math
from dataclasses import dataclass
from typing import Literal

import ray
import torch
from pydantic import BaseModel
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from copt.core.devices import gpu_problem
from copt.errors import InputError
from copt_service.experiment import Experiment, Resources
from copt_service.tuning.autoscaler import possible_workers

log = logging.getLogger(__name__)
Bundle = dict[str, float]
GIB = 2**30
MOST_THREADS = 4  # the networks are too small for more to pay
CORES_PER_GPU_TRIAL = 4
TRIALS_PER_GPU = 4
ASSUMED_GPU_GIB = 16
ASSUMED_HOST_GIB = 64  # an autoscaler need not state its nodes' memory
MOST_PENDING = 200


class Layout(BaseModel, frozen=True):
    """The processes of one trial. With no remote learner, the trial's own process learns and holds the GPU."""

    cpus: float = 1
    gpus: float = 0
    runners: int = 0
    envs_per_runner: int = 1
    evaluators: int = 0
    cpus_per_runner: float = 1
    learners: int = 0
    cpus_per_learner: float = 1
    memory: int = 0
    """The bytes that each learner reserves, so that Ray puts no more camera runs on a node than it can hold."""

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus_per_learner if self.learners else self.cpus))

    def envs_per_run(self, runs: int) -> int:
        return self.envs_per_runner * max(1, self.runners // runs)

    def bundles(self) -> list[Bundle]:
        """In RLlib's order: the trial, its runners, its evaluation runners, its learners."""
        learning = {name: amount for name, amount in (("GPU", self.gpus), ("memory", self.memory)) if amount}
        main = {"CPU": self.cpus} | ({} if self.learners else learning)
        runners = [{"CPU": self.cpus_per_runner}] * (self.runners + self.evaluators)
        return [main, *runners, *[{"CPU": self.cpus_per_learner} | learning] * self.learners]

    def __str__(self) -> str:
        counts = {"runner": self.runners, "evaluation runner": self.evaluators, "learner": self.learners}
        parts = [f"{count} {kind}{'s' * (count > 1)}" for kind, count in counts.items() if count]
        return _amounts(self.bundles()) + (f" ({', '.join(parts)})" if parts else "")


def _total(bundles: list[Bundle], resource: str) -> float:
    return sum(bundle.get(resource, 0) for bundle in bundles)


def _amounts(bundles: list[Bundle]) -> str:
    totals = {resource: _total(bundles, resource) for resource in ("CPU", "GPU")}
    return " and ".join(f"{n:g} {name}{'s' * (n > 1)}" for name, n in totals.items() if n) or "no CPU"


def fits(bundles: list[Bundle], nodes: list[Bundle]) -> bool:
    """Whether each bundle finds room on a node, largest first. Sums would accept 2 CPUs on two nodes of 1."""
    free = [dict(node) for node in sorted(nodes, key=lambda node: (node.get("GPU", 0), node.get("CPU", 0)))]
    for bundle in sorted(bundles, key=lambda bundle: (bundle.get("GPU", 0), bundle["CPU"]), reverse=True):
        node = next((node for node in free if all(node.get(k, 0) >= n - 1e-9 for k, n in bundle.items())), None)
        if node is None:
            return False
        node.update({resource: node[resource] - amount for resource, amount in bundle.items()})
    return True


def live_nodes() -> list[Bundle]:
    """The resources of each node that is up now."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _try_gpu() -> tuple[str | None, int | None]:
    """What keeps this node's torch from using its GPU, or else the GPU's memory."""
    problem = gpu_problem()
    return problem, None if problem else torch.cuda.get_device_properties(0).total_memory


def _try_gpus() -> list[tuple[str | None, int | None]]:
    """`_try_gpu` on each node with a GPU, in a process that then ends and so frees what CUDA took."""
    own, answers = ray.get_runtime_context().get_node_id(), []
    # The task reserves no GPU, so that it never waits for one, and Ray must not hide them from it.
    visible = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0, runtime_env=visible)(_try_gpu)
    asked = []
    for node in (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")):
        if node["NodeID"] == own and not torch.cuda.is_available():
            answers.append(_try_gpu())
        else:
            pinned = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            asked.append(task.options(scheduling_strategy=pinned).remote())
    alive = len(live_nodes())
    for answer in asked:
        try:
            answers.append(ray.get(answer))
        except RayError as error:
            if len(live_nodes()) >= alive:  # a node that has left needs no verdict
                answers.append((f"Trying a GPU failed ({type(error).__name__}).", None))
    return answers


@dataclass(frozen=True)
class Cluster:
    nodes: list[Bundle]
    """For an autoscaling cluster, the nodes at its largest."""
    autoscaling: bool = False
    gpu_bytes: float = ASSUMED_GPU_GIB * GIB

    @classmethod
    def survey(cls, resources: Resources) -> "Cluster":
        """The cluster that this process has joined. `device: auto` counts GPUs only if torch can use them."""
        nodes, workers = live_nodes(), possible_workers()
        if workers:
            # The autoscaler's own nodes are among its possible ones, and the head is never one of them.
            nodes = [node for node in nodes if "node:__internal_head__" in node] + workers
        tried = _try_gpus() if resources.device != "cpu" and resources.gpus != 0 else []
        problem = next((problem for problem, _ in tried if problem), None)
        if problem and resources.device == "auto" and not resources.gpus:
            log.warning("%s Training on CPUs.", problem)
            nodes = [node | {"GPU": 0} for node in nodes]
        measured = min((size for _, size in tried if size), default=ASSUMED_GPU_GIB * GIB)
        return cls(nodes, bool(workers), resources.gpu_memory_gb * GIB if resources.gpu_memory_gb else measured)

    def most_pending(self, resources: Resources, *, adaptive: bool) -> int:
        """How many trials may wait for room at once.

        Nodes are started for waiting trials, so a cluster that grows should see them all. On any other, an `adaptive`
        search should choose each candidate as late as it can.
        """
        if self.autoscaling or resources.wait_s is not None:
            return MOST_PENDING
        return 1 if adaptive else min(int(self.total("CPU")) + 1, MOST_PENDING)

    def total(self, resource: str) -> float:
        return _total(self.nodes, resource)

    def largest(self, resource: str) -> float:
        return max(node.get(resource, 0) for node in self.nodes)

    def device(self, resources: Resources) -> Literal["cpu", "cuda"]:
        if resources.device != "auto":
            return resources.device
        return "cuda" if (self.total("GPU") if resources.gpus is None else resources.gpus) else "cpu"

    def gpu_share(self, resources: Resources, trials: int) -> float:
        """One small model leaves most of a GPU idle, so trials share one as far as there are cores to feed them."""
        if self.device(resources) == "cpu":
            return 0
        if resources.gpus or resources.learners:
            return resources.gpus or 1
        gpus = max(1, self.total("GPU"))
        fed = self.total("CPU") / gpus // CORES_PER_GPU_TRIAL
        sharing = max(1, min(math.ceil(min(trials, resources.max_concurrent or trials) / gpus), fed, TRIALS_PER_GPU))
        return math.floor(100 / sharing) / 100

    def run_bytes(self, resources: Resources, trials: int) -> float:
        """The memory that the runs of one stack may take together."""
        share = self.gpu_share(resources, trials)
        # A snapshot copies all of the replay but its frames, and the processes take memory of their own.
        host = (
            (self.largest("memory") or ASSUMED_HOST_GIB * GIB)
            / 4
            * (share or 1 / max(1, min(trials, self.largest("CPU"))))
        )
        return min(host, 0.7 * share * self.gpu_bytes) if share else host

    def room_for(self, size: float, resources: Resources) -> int:
        """How many trials of `size` bytes the cluster's memory holds at once; at least one."""
        if self.device(resources) == "cuda":
            return max(1, int(self.total("GPU") * (self.gpu_bytes // size)))
        return max(1, int(sum((node.get("memory") or ASSUMED_HOST_GIB * GIB) // size for node in self.nodes)))

    def layout(self, experiment: Experiment, *, trials: int, runs: int, interacts: bool, memory: int = 0) -> Layout:
        """What the experiment asks for, with the rest chosen for one of `trials` trials that holds `runs` runs.

        A run never gets more than one runner by default, so that its curve does not depend on the machine's size.
        On a CPU the trial reserves `memory` bytes, if the nodes state theirs and can hold that much.
        """
        asked = experiment.resources
        gpus = self.gpu_share(asked, trials)
        together = min(trials, asked.max_concurrent or trials)
        if gpus:
            together = min(together, max(1, int(self.total("GPU") * (1 / gpus // 1)) // max(1, asked.learners)))
        cores = max(1, int(min(self.total("CPU") // together, self.largest("CPU"))))
        spare = max(0, cores - int(asked.cpus or 1) - asked.learners)
        if not gpus:  # the learner is the bottleneck, and has first call
            spare = spare // 2 if cores >= 4 else 0
        runners = asked.runners if asked.runners is not None else min(runs, (spare + 1) // 2)
        runners *= interacts
        evaluators = experiment.evaluation.runners
        if evaluators is None:
            evaluators = max(0, min(runs * (2 if gpus and interacts else 1), spare - runners))
        remote = (runners + evaluators) * (asked.cpus_per_runner or 1)
        threads = 1 if gpus else max(1, min(MOST_THREADS, int(cores - remote - bool(asked.learners))))
        counts = {"runners": runners, "evaluators": evaluators, "learners": asked.learners}
        layouts = [
            Layout(
                **counts,
                gpus=gpus,
                envs_per_runner=asked.envs_per_runner,
                cpus=asked.cpus or (helper if asked.learners else main),
                cpus_per_runner=asked.cpus_per_runner or helper,
                cpus_per_learner=asked.cpus_per_learner or helper * max(1, main // max(1, asked.learners)),
            )
            for main, helper in ((threads, 1), (1, 0.5), (0.5, 0.5))  # on a small machine, two may share a core
        ]
        chosen = next((layout for layout in layouts if fits(layout.bundles(), self.nodes)), layouts[0])
        reserving = chosen.model_copy(update={"memory": 0 if gpus else memory})
        return reserving if fits(reserving.bundles(), self.nodes) else chosen

    def check_fit(self, layout: Layout, resources: Resources) -> None:
        if resources.wait_s is not None or fits(layout.bundles(), self.nodes):
            return
        if layout.gpus and not self.total("GPU"):
            fix = "Set resources.device=cpu and leave out resources.gpus"
        else:
            fix = "Lower resources.runners, cpus, cpus_per_runner, learners, gpus or evaluation.runners"
        raise InputError(
            f"A trial needs {layout}, which does not fit {self}. {fix}; "
            "or, if more nodes are coming, set resources.wait_s to wait for them."
        )

    def check_memory(self, name: str, needed: float, resources: Resources, *, cameras: bool = False) -> None:
        on_gpu = self.device(resources) == "cuda"
        available = self.gpu_bytes if on_gpu else self.largest("memory")
        if available and needed > available and resources.wait_s is None:
            where = "a GPU (resources.gpu_memory_gb)" if on_gpu else "the largest node"
            fix = "replay_size, or make the images smaller" if cameras else "replay_size, width or batch_size"
            raise InputError(
                f"A run of {name} needs about {needed / GIB:.1f} GiB, which does not fit the {available / GIB:.1f} GiB "
                f"of {where}. Lower hyperparameters.{fix}."
            )

    def __str__(self) -> str:
        if len(self.nodes) == 1:
            return f"this machine's {_amounts(self.nodes)}"
        size = f"{_amounts(self.nodes)} on {len(self.nodes)} nodes, none with over {self.largest('CPU'):g} CPUs"
        return f"the cluster{' at its largest' * self.autoscaling} ({size})"
