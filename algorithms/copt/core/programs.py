"""Running a block of updates fast: compiled kernels, and one CUDA graph for the block. No maths lives here."""

import ctypes
import os
import platform
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from copt.cache import cache_dir
from copt.core.draws import Draws, derive_seed

BLOCKS_PER_DRAW = 32
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def can_compile(device: torch.device) -> bool:
    """Inductor builds CPU kernels with a C++ compiler, and Triton its launchers with a C compiler."""
    variable, default = ("CC", "gcc") if device.type == "cuda" else ("CXX", "g++")
    return shutil.which(os.environ.get(variable, default)) is not None


@contextmanager
def fast_maths(*, one_thread: bool = False) -> Iterator[None]:
    """TF32 products on a GPU; no denormals, which decaying Adam moments become and which stall a CPU."""
    before, threads = torch.backends.cuda.matmul.allow_tf32, torch.get_num_threads()
    torch.set_num_threads(1 if one_thread else threads)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)
        torch.backends.cuda.matmul.allow_tf32 = before


def keep_freed_memory() -> None:
    """Stop glibc handing activations back to the kernel, only to fault them in again at the next update."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


class Kernel:
    """A function of draws and tensors that also reads and writes `state` in place."""

    def __init__(self, function: Callable[..., Any], state: Sequence[Tensor]) -> None:
        self.function, self.state = function, state
        self.width = 0
        self.compiling = False
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, draws: Draws, *inputs: Tensor) -> Any:
        if not self.compiling:
            before = draws.used
            result = self.function(draws, *inputs)
            self.width = draws.used - before
            return result
        arguments = (draws.uniform(self.width), *inputs)
        self._compiled = self._compiled or self._compile(arguments)
        return self._compiled(*arguments)

    def _compile(self, arguments: tuple[Tensor, ...]) -> Callable[..., Any]:
        """Trace the step with its backward pass and optimiser into one flat graph, then compile that.

        `torch.compile` cannot take the step as written, since it has no double backward for gradient penalties.
        """
        from torch import _inductor
        from torch._inductor.runtime.cache_dir_utils import default_cache_dir
        from torch.fx.experimental.proxy_tensor import make_fx

        if os.environ.get(CACHE_VARIABLE, default_cache_dir()) == default_cache_dir():  # torch sets it on import
            os.environ[CACHE_VARIABLE] = str(cache_dir("kernels"))
        count = len(arguments)

        def flat(tensors: list[Tensor]) -> list[Tensor]:
            return list(self.function(Draws(tensors[0]), *tensors[1:count]) or ())

        graph = make_fx(lambda *tensors: flat(list(tensors)))(*arguments, *self.state)
        graph.graph.eliminate_dead_code()
        slots = graph.graph.find_nodes(op="placeholder")[count:]
        state = [tensor.detach() for tensor, slot in zip(self.state, slots, strict=True) if slot.users]
        for slot in slots:
            if not slot.users:
                graph.graph.erase_node(slot)
        for node in graph.graph.nodes:
            node.meta.clear()  # shapes from tracing, which the compiler works out again in its own way
        graph.recompile()
        with torch.no_grad():
            # A C++ wrapper cuts a CPU's call overhead; on a GPU, the captured graph removes it.
            options = {"config_patches": {"size_asserts": False, "cpp_wrapper": arguments[0].is_cpu}}
            compiled = _inductor.standalone_compile(
                graph, [*arguments, *state], dynamic_shapes="from_example_inputs", options=options
            )
        return lambda *inputs: compiled(*inputs, *state)


@contextmanager
def _undone(state: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in state]
    yield
    for tensor, value in zip(state, saved, strict=True):
        tensor.detach().copy_(value)


class Loop:
    """Repeats `block`, giving each run uniforms that depend only on its seed and on how far the loop has come."""

    def __init__(
        self,
        block: Callable[[Draws], None],
        keys: Sequence[tuple[int | str, ...]],
        *,
        changes: Sequence[Tensor],
        compiled: Sequence[Kernel],
        capture: bool,
    ) -> None:
        keep_freed_memory()
        self.block, self.keys = block, keys
        self.device = changes[0].device
        self.generator = torch.Generator(self.device)
        self.graph: torch.cuda.CUDAGraph | None = None
        with _undone(changes):
            rehearsal = Draws(torch.empty(len(keys), 0, device=self.device))
            block(rehearsal)
            self.pool = torch.full((len(keys), rehearsal.used), 0.5, device=self.device)
            for kernel in compiled:
                kernel.compiling = True
            if compiled:
                block(Draws(self.pool))
            if capture:
                self._capture()

    def _capture(self) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set up their workspaces on first use of a stream
            self.block(Draws(self.pool))
        torch.cuda.current_stream().wait_stream(stream)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.block(Draws(self.pool))

    def run(self, done: int, count: int) -> None:
        for first in range(done, done + count, BLOCKS_PER_DRAW):
            blocks = min(BLOCKS_PER_DRAW, done + count - first)
            pools = torch.empty(len(self.keys), blocks, self.pool.shape[1], device=self.device)
            for pool, key in zip(pools, self.keys, strict=True):
                pool.uniform_(generator=self.generator.manual_seed(derive_seed(*key, first)))
            for pool in pools.unbind(1):
                self.pool.copy_(pool)
                if self.graph:
                    self.graph.replay()
                else:
                    self.block(Draws(self.pool))
