"""Where kernels run: on a GPU, or thread by thread on the host.

All that differs between the two is here, so tests without a GPU cover the rest of the package.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from fastrl.cuda import NOT_BUILT, has_kernels
from fastrl.errors import UsageError, first_line

if has_kernels():
    from fastrl import _cuda

Wait: TypeAlias = Callable[[], None]
Work: TypeAlias = Callable[[], object]


class Device(Protocol):
    place: torch.device  # Of the tensors that its kernels take.
    why_no_kernels: str | None  # If set, only torch's operations run here, and `launch` does not.

    def launch(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Calls a function of fastrl._cuda with a queue, and these arguments after it."""

    def pinned(self, nbytes: int) -> Tensor:
        """Bytes on the host, to and from which copies need not block."""

    def mark(self) -> Wait:
        """Gives a function that waits for what has been queued up to now."""

    def is_capturing(self) -> bool: ...

    def capture(self, work: Work, warm_up: Work = lambda: None) -> Callable[[], None]:
        """Records what `work` launches, without running it. Gives a function that replays that.

        `warm_up` is run first, on the same stream, for libraries that set themselves up lazily.
        """


class Gpu:
    """Queues everything on torch's current stream, which is looked up at every call."""

    def __init__(self, index: int) -> None:
        self.place = torch.device("cuda", index)
        try:
            # Torch calls a GPU available even if it has no code for it, or another process owns it.
            torch.ones(2, device=self.place).sum().item()
        except RuntimeError as error:
            raise UsageError(
                f"torch {torch.__version__} cannot compute on {self.place} ({first_line(error)}); "
                "see in nvidia-smi that the GPU is free, and install a build of torch that suits it"
            ) from error
        self.why_no_kernels = self._load_kernels() if has_kernels() else NOT_BUILT

    def _load_kernels(self) -> str | None:
        with torch.cuda.device(self.place):
            reason = _cuda.load_kernels()
        if not reason:
            return None
        return (
            f"fastrl's kernels, built with CUDA {_cuda.TOOLKIT}, cannot run on "
            f"{torch.cuda.get_device_name(self.place)}: {reason} (update the driver, or reinstall "
            "with a toolkit that suits it and CUDAARCHS=native)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return open_gpu, (self.place.index,)

    def launch(self, kernel: Callable[..., None], *arguments: Any) -> None:
        with torch.cuda.device(self.place):
            kernel(_cuda.Stream(torch.cuda.current_stream(self.place).cuda_stream), *arguments)

    def pinned(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def mark(self) -> Wait:
        return torch.cuda.current_stream(self.place).record_event().synchronize

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.place):
            return torch.cuda.is_current_stream_capturing()

    def capture(self, work: Work, warm_up: Work = lambda: None) -> Callable[[], None]:
        gc.collect()  # Freeing an older graph during the capture would spoil it.
        with torch.cuda.device(self.place):
            graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                warm_up()
            side.synchronize()
            # By default, another thread's use of the GPU would spoil it too.
            capturing = torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local")
            with torch.cuda.stream(side), capturing:  # A failed capture does not leave its stream.
                work()
        return graph.replay


def open_gpu(index: int | None) -> Gpu:
    """That GPU, or torch's current one. `missing_for_torch()` must be empty."""
    count = torch.cuda.device_count()
    if index is not None and index >= count:
        raise UsageError(f"device is 'cuda:{index}', but torch sees {count} GPUs, numbered from 0")
    return _open_once(torch.cuda.current_device() if index is None else index)


_open_once = functools.cache(Gpu)


class Emulator:
    """Runs the kernels over CPU tensors, for tests. Pass it as a buffer's `device=`.

    Each launch runs its threads in another order, which follows from `seed`. Like a CUDA graph,
    `capture` keeps the launches' addresses, so their tensors must stay alive. Unlike one, it does
    not see torch's own operations, which run at once: capture what comes before and after apart.
    """

    place = torch.device("cpu")
    why_no_kernels: str | None = None

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._queue = _cuda.Emulator(seed)
        self._recorded: list[Callable[[], None]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Emulator, (self._seed,)

    def launch(self, kernel: Callable[..., None], *arguments: Any) -> None:
        if self._recorded is None:
            kernel(self._queue, *arguments)
        else:
            self._recorded.append(functools.partial(kernel, self._queue, *arguments))

    def pinned(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def mark(self) -> Wait:
        return lambda: None

    def is_capturing(self) -> bool:
        return self._recorded is not None

    def capture(self, work: Work, warm_up: Work = lambda: None) -> Callable[[], None]:
        warm_up()
        launches = self._recorded = []
        try:
            work()
        finally:
            self._recorded = None

        def replay() -> None:
            for launch in launches:
                launch()

        return replay
