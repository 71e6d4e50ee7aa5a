"""Running a block of updates fast: compiled kernels, and one CUDA graph for the block. No maths lives here."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from copt.allocator import keep_freed_memory
from copt.cache import cache_dir
from copt.core.draws import Draws, derive_seed
from copt.core.lowering import FOR_CPU, FOR_GPU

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


class Kernel:
    """A function of draws and tensors that also reads and writes `state` in place.

    Once compiled, `state` holds only the tensors that it really touches.
    """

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

        on_cpu = arguments[0].is_cpu
        graph = make_fx(lambda *tensors: flat(list(tensors)), FOR_CPU if on_cpu else FOR_GPU)(*arguments, *self.state)
        graph.graph.eliminate_dead_code()
        slots = graph.graph.find_nodes(op="placeholder")[count:]
        self.state = [tensor for tensor, slot in zip(self.state, slots, strict=True) if slot.users]
        state = [tensor.detach() for tensor in self.state]
        for slot in slots:
            if not slot.users:
                graph.graph.erase_node(slot)
        for node in graph.graph.nodes:
            node.meta.clear()  # shapes from tracing, which the compiler works out again in its own way
        graph.recompile()
        with torch.no_grad():
            # A C++ wrapper cuts a CPU's call overhead; on a GPU, the captured graph removes it.
            # The pattern matcher takes seconds to load, and has nothing for these graphs.
            patches = {"size_asserts": False, "cpp_wrapper": on_cpu, "pattern_matcher": False}
            if not on_cpu:  # it would tune on random inputs, which index outside the replay
                patches["triton.autotune_at_compile_time"] = False
            options = {"config_patches": patches}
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


Batches = list[list[Tensor]]


class Block(NamedTuple):
    """A few updates: their batches are labelled, and then two lanes of steps that share no network are taken."""

    label: Callable[[Draws], Batches]
    beside: Callable[[Draws, Batches], None]
    main: Callable[[Draws, Batches], None]


class Loop:
    """Repeats `block`, giving each run uniforms that depend only on its seed and on how far the loop has come."""

    def __init__(
        self,
        block: Block,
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
        self.side = torch.cuda.Stream() if capture else None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.threaded = False
        """A second thread labels and takes the steps beside, running ahead. Only if that cannot change the result."""
        with _undone(changes):
            rehearsal = Draws(torch.empty(len(keys), 0, device=self.device))
            self._once(rehearsal)
            self.pool = torch.full((len(keys), rehearsal.used), 0.5, device=self.device)
            for kernel in compiled:
                kernel.compiling = True
            if compiled:
                self._once(Draws(self.pool))
            if capture:
                self._capture()

    def _ahead(self, draws: Draws) -> tuple[Draws, Batches]:
        batches = self.block.label(draws)
        if self.side:
            self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side) if self.side else nullcontext():
            self.block.beside(draws, batches)
        return draws, batches

    def _once(self, draws: Draws) -> None:
        self.block.main(*self._ahead(draws))
        if self.side:
            torch.cuda.current_stream().wait_stream(self.side)

    def _capture(self) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set up their workspaces on first use of a stream
            self._once(Draws(self.pool))
        torch.cuda.current_stream().wait_stream(stream)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self._once(Draws(self.pool))

    def run(self, done: int, count: int) -> None:
        for first in range(done, done + count, BLOCKS_PER_DRAW):
            blocks = min(BLOCKS_PER_DRAW, done + count - first)
            pools = torch.empty(len(self.keys), blocks, self.pool.shape[1], device=self.device)
            for pool, key in zip(pools, self.keys, strict=True):
                pool.uniform_(generator=self.generator.manual_seed(derive_seed(*key, first)))
            if self.threaded:
                self._run_threaded([Draws(pool.contiguous()) for pool in pools.unbind(1)])
                continue
            for pool in pools.unbind(1):
                self.pool.copy_(pool)
                if self.graph:
                    self.graph.replay()
                else:
                    self._once(Draws(self.pool))

    def _run_threaded(self, blocks: list[Draws]) -> None:
        def ahead(draws: Draws) -> tuple[Draws, Batches]:
            torch.set_flush_denormal(True)  # each thread has a setting of its own
            return self._ahead(draws)

        with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)) as helper:
            for labelled in helper.map(ahead, blocks):
                self.block.main(*labelled)
