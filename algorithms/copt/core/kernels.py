"""Compiling one step of an update. A kernel depends on shapes alone, so one compilation serves many runs."""

import copyreg
import os
import platform
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from multiprocessing import current_process
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from zlib import crc32

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from copt.cache import cache_dir
from copt.core.draws import Draws
from copt.core.lowering import FOR_CPU, FOR_GPU

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
HELPER = "copt-compile"
"""The name of a process that compiles only to fill the cache."""
PATIENCE_S = 180
"""How long to wait for a kernel that another process is compiling, before compiling it here too."""

# Inductor's cache key is a pickle, in which a memory format is named after whichever loaded module first imported
# torch. Two programs would then compile the same kernel twice.
copyreg.pickle(torch.memory_format, lambda form: (resolve_name, (str(form),)))


def can_compile(device: torch.device) -> bool:
    """Inductor builds CPU kernels with a C++ compiler, and Triton its launchers with a C compiler."""
    variable, default = ("CC", "gcc") if device.type == "cuda" else ("CXX", "g++")
    return shutil.which(os.environ.get(variable, default)) is not None


def failure_cause(error: Exception) -> str:
    """Why compiling failed, in a line. A compiler's own report runs to pages."""
    if "Python.h" in str(error):
        return "Python's C headers are missing. On Debian and Ubuntu they are in the package python3-dev."
    lines = str(error).strip().splitlines() or [""]
    line = next((line for line in lines if "error:" in line), lines[0])
    return f"{type(error).__name__}: {line.strip()[-300:].rstrip('.')}."


class Kernel:
    """A function of draws and tensors that also reads and writes `state` in place.

    The `tables` among the state may have any length. Once compiled, `state` holds only what it really touches.
    """

    def __init__(self, function: Callable[..., Any], state: Sequence[Tensor], tables: Sequence[Tensor]) -> None:
        self.function, self.state, self.tables = function, state, tables
        self.width = 0
        self.compiling = False
        self.examples: tuple[Tensor, ...] = ()
        """The arguments of the first call after `compiling` was set. The kernel is compiled for their layout."""
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, draws: Draws, *inputs: Tensor) -> Any:
        if not self.compiling:
            before = draws.used
            result = self.function(draws, *inputs)
            self.width = draws.used - before
            return result
        arguments = (draws.uniform(self.width), *inputs)
        if self._compiled:
            return self._compiled(*arguments)
        self.examples = self.examples or arguments
        return self.function(Draws(arguments[0]), *inputs)

    @cached_property
    def graph(self) -> torch.fx.GraphModule:
        """The step with its backward pass and optimiser as one flat graph of the arguments and the state.

        `torch.compile` cannot take the step as written, since it has no double backward for gradient penalties.
        """
        from torch.fx.experimental.proxy_tensor import make_fx

        arguments, count = self.examples, len(self.examples)

        def flat(tensors: list[Tensor]) -> list[Tensor]:
            return list(self.function(Draws(tensors[0]), *tensors[1:count]) or ())

        lowerings = FOR_CPU if arguments[0].is_cpu else FOR_GPU
        graph = make_fx(lambda *tensors: flat(list(tensors)), lowerings)(*arguments, *self.state)
        graph.graph.eliminate_dead_code()
        slots = graph.graph.find_nodes(op="placeholder")[count:]
        self.state = [tensor for tensor, slot in zip(self.state, slots, strict=True) if slot.users]
        for slot in slots:
            if not slot.users:
                graph.graph.erase_node(slot)
        for node in graph.graph.nodes:
            node.meta.clear()  # shapes from tracing, which the compiler works out again in its own way
        graph.recompile()
        return graph

    def compile(self) -> None:
        """Compile the graph, or load it from the cache.

        These names are private to torch. If one is gone, compiling fails, and the caller can go on without it.
        """
        from torch import _guards, _inductor
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

        graph, mode = self.graph, FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        state = [tensor.detach() for tensor in self.state]

        def example(tensor: Tensor) -> Tensor:
            sizes = [DimDynamic.STATIC] * tensor.ndim
            if any(tensor is table for table in self.tables):
                sizes[0] = DimDynamic.DYNAMIC
            return mode.from_tensor(tensor.detach(), symbolic_context=StatelessSymbolicContext(dynamic_sizes=sizes))

        examples: list[Any] = [example(tensor) for tensor in (*self.examples, *self.state)]
        options = {"config_patches": _inductor_options(self.examples[0].is_cpu)}
        with torch.no_grad(), _guards.tracing(_guards.TracingContext(mode)):
            compiled = _inductor.standalone_compile(
                graph, examples, dynamic_shapes="from_tracing_context", options=options
            )
        self._compiled = lambda *inputs: compiled(*inputs, *state)


def compile_all(kernels: Sequence[Kernel]) -> None:
    """Compile these kernels, sharing the work with every other process that needs them now.

    Each process takes the kernels that nobody else has locked, and afterwards finds the others in the cache. Tracing
    takes each step once, so the caller has to restore the state.
    """
    locks, taken = _cache_folder() / "locks", []
    helping = current_process().name == HELPER
    for kernel in kernels if helping else reversed(kernels):  # from both ends, so that the two meet only once
        lock = FileLock(locks / f"copt-{crc32(kernel.graph.code.encode()):08x}")
        if not _compile_under(lock, kernel, 0):
            taken.append((lock, kernel))
    for lock, kernel in [] if helping else reversed(taken):
        if not _compile_under(lock, kernel, PATIENCE_S):
            kernel.compile()


def _compile_under(lock: FileLock, kernel: Kernel, wait_s: float) -> bool:
    """False if another process still holds the lock after `wait_s`."""
    with suppress(Timeout), lock.acquire(wait_s):
        kernel.compile()
        return True
    return False


def _cache_folder() -> Path:
    """Point Inductor to our cache, unless the user has chosen one."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get(CACHE_VARIABLE, default_cache_dir()) == default_cache_dir():  # torch sets it on import
        os.environ[CACHE_VARIABLE] = str(cache_dir("kernels"))
    return Path(os.environ[CACHE_VARIABLE])


def _inductor_options(on_cpu: bool) -> dict[str, Any]:
    from torch._inductor import config

    # A C++ wrapper cuts a CPU's call overhead; on a GPU, the captured graph removes it.
    # The pattern matcher takes seconds to load, and has nothing for these graphs.
    options = {"size_asserts": False, "cpp_wrapper": on_cpu, "pattern_matcher": False}
    if not on_cpu:  # it would tune on random inputs, which index outside the replay
        options["triton.autotune_at_compile_time"] = False
    elif platform.machine() == "x86_64":  # every C++20 compiler knows AVX, and trying that out takes five seconds
        options["cpp.vec_isa_ok"] = True
    if hasattr(config.aot_inductor, "enable_line_tables"):
        options["aot_inductor.enable_line_tables"] = False
    return options
