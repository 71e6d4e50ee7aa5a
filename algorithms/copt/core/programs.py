"""Running a block of updates fast: compiled kernels, and one CUDA graph for the block. No maths lives here."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from copt.core.draws import Draws, derive_seed
from copt.core.kernels import Kernel, compile_all

BLOCKS_PER_DRAW = 32


@contextmanager
def fast_maths(*, one_thread: bool = False) -> Iterator[None]:
    """TF32 products on a GPU; no denormals, which decaying Adam moments become and which stall a CPU."""
    torch.set_flush_denormal(True)
    try:
        with single_thread() if one_thread else nullcontext(), _tf32():
            yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def single_thread() -> Iterator[None]:
    """For small operations, which gain nothing from threads, and crawl when one of them waits for a busy core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _tf32() -> Iterator[None]:
    """Torch has an old and a new switch. Setting the old one sets both, and reading it raises if they disagree."""
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    try:
        allowed = matmul.allow_tf32
    except RuntimeError:
        allowed = precision != "tf32"
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = allowed
        if precision is not None:
            matmul.fp32_precision = precision


@contextmanager
def _undone(state: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in state]
    try:
        yield
    finally:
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
                self._once(Draws(self.pool))  # which shows each kernel its arguments
                compile_all([kernel for kernel in compiled if kernel.examples])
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
        """Take `count` blocks, of which the first is the loop's number `done`."""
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
