"""What the cluster has, what a trial takes, and whether the one holds the other."""

import math
from dataclasses import dataclass
from typing import Literal

import ray
import torch
from pydantic import BaseModel

from copt.errors import InputError
from copt_service.experiment import Experiment, Resources

Bundle = dict[str, float]
GIB = 2**30
MOST_THREADS = 4  # the networks are too small for more to pay
CORES_PER_GPU_TRIAL = 4
TRIALS_PER_GPU = 4
ASSUMED_GPU_GIB = 16
ASSUMED_HOST_GIB = 64  # an autoscaler need not state its nodes' memory
NODES_PER_GROUP = 1000  # stands in for an autoscaler group with no upper limit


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

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus_per_learner if self.learners else self.cpus))

    def envs_per_run(self, runs: int) -> int:
        return self.envs_per_runner * max(1, self.runners // runs)

    def bundles(self) -> list[Bundle]:
        """In RLlib's order: the trial, its runners, its evaluation runners, its learners."""
        gpu = {"GPU": self.gpus} if self.gpus else {}
        main = {"CPU": self.cpus} | ({} if self.learners else gpu)
        runners = [{"CPU": self.cpus_per_runner}] * (self.runners + self.evaluators)
        return [main, *runners, *[{"CPU": self.cpus_per_learner} | gpu] * self.learners]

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
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@dataclass(frozen=True)
class Cluster:
    nodes: list[Bundle]
    """For an autoscaling cluster, the nodes at its largest."""
    autoscaling: bool = False
    gpu_bytes: float = ASSUMED_GPU_GIB * GIB

    @classmethod
    def survey(cls, resources: Resources) -> "Cluster":
        nodes = live_nodes()
        if len(nodes) == 1 and torch.version.cuda is None and resources.device == "auto" and not resources.gpus:
            nodes = [nodes[0] | {"GPU": 0}]  # a card that this build of torch cannot use
        config = ray._private.state.state.get_cluster_config()  # what Ray Data reads too; there is no public call
        possible = [
            {resource: float(amount) for resource, amount in group.resources.items()}
            for group in (config.node_group_configs if config else [])
            for _ in range(min(group.max_count, NODES_PER_GROUP) if group.max_count >= 0 else NODES_PER_GROUP)
        ]
        gpu_bytes = (resources.gpu_memory_gb or ASSUMED_GPU_GIB) * GIB
        if resources.gpu_memory_gb is None and torch.cuda.is_available():
            gpu_bytes = torch.cuda.get_device_properties(0).total_memory
        grows = any(_total(possible, resource) > _total(nodes, resource) for resource in ("CPU", "GPU"))
        return cls(possible if grows else nodes, grows, gpu_bytes)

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
        # A snapshot passes through the host's memory a few times over.
        host = (
            (self.largest("memory") or ASSUMED_HOST_GIB * GIB)
            / 4
            * (share or 1 / max(1, min(trials, self.largest("CPU"))))
        )
        return min(host, 0.7 * share * self.gpu_bytes) if share else host

    def layout(self, experiment: Experiment, *, trials: int, runs: int, interacts: bool) -> Layout:
        """What the experiment asks for, with the rest chosen for one of `trials` trials that holds `runs` runs.

        A run never gets more than one runner by default, so that its curve does not depend on the machine's size.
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
        return next((layout for layout in layouts if fits(layout.bundles(), self.nodes)), layouts[0])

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

    def check_memory(self, name: str, needed: float, resources: Resources) -> None:
        on_gpu = self.device(resources) == "cuda"
        available = self.gpu_bytes if on_gpu else self.largest("memory")
        if available and needed > available and resources.wait_s is None:
            where = "a GPU (resources.gpu_memory_gb)" if on_gpu else "the largest node"
            raise InputError(
                f"A run of {name} needs about {needed / GIB:.1f} GiB, which does not fit the {available / GIB:.1f} GiB "
                f"of {where}. Lower hyperparameters.replay_size, width or batch_size."
            )

    def __str__(self) -> str:
        if len(self.nodes) == 1:
            return f"this machine's {_amounts(self.nodes)}"
        size = f"{_amounts(self.nodes)} on {len(self.nodes)} nodes, none with over {self.largest('CPU'):g} CPUs"
        return f"the cluster{' at its largest' * self.autoscaling} ({size})"
