"""One network's use of a GPU: its memory, the order of its work, and replays of its launches."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
import triton

from kestrel.cuda.lowering import TARGET
from kestrel.graph.placement import align

LEAST_CAPABILITY = (8, 0)  # the first with TF32
KEPT_REPLAYS = 16
WAKING_SECONDS = 1e-3  # ample for a thread to wake and take a lock
ADVICE = "free some of its memory, or use less data or a smaller batch"
Launch = Callable[[], None]

_one_capture = threading.Lock()  # PyTorch allows one at a time in a process


def start(launches: Iterable[Launch]) -> None:
    for launch in launches:
        launch()


def _gpu(index: int | None) -> torch.device:
    if not torch.cuda.is_available() or torch.version.cuda is None:
        build = "" if torch.version.cuda else f", as PyTorch {torch.__version__} was built without CUDA"
        raise RuntimeError(f"no GPU was found{build}; Kestrel needs an NVIDIA GPU and its driver")
    index = torch.cuda.current_device() if index is None else index
    if index >= torch.cuda.device_count():
        raise RuntimeError(f"no GPU was found at cuda:{index}; this machine has {torch.cuda.device_count()}")
    if (found := torch.cuda.get_device_capability(index)) < LEAST_CAPABILITY:
        raise RuntimeError(
            f"no GPU was found that is new enough: cuda:{index} has compute capability {found[0]}.{found[1]}, and "
            "Kestrel needs 8.0"
        )
    return torch.device("cuda", index)


class Device:
    """Under TRITON_INTERPRET=1, Triton runs kernels in NumPy, and the host's memory stands in for the GPU's."""

    def __init__(self, index: int | None) -> None:
        self.interpreted = bool(triton.knobs.runtime.interpret)
        self.place = torch.device("cpu") if self.interpreted else _gpu(index)
        self.name = f"cuda:{self.place.index or 0}"
        self.arenas: weakref.WeakSet[Arena] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._waiting: set[int] = set()  # threads, for the lock
        self._stream: torch.cuda.Stream | None = None  # that had the last turn
        self.capturing = False  # in this turn: whether the caller is recording a CUDA graph of their own

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Work goes on the caller's stream, after all of this network's earlier work on any stream."""
        self._waiting.add(thread := threading.get_ident())
        with self._lock, torch.cuda.device(-1 if self.interpreted else self.place.index):
            self._waiting.discard(thread)
            self.capturing = not self.interpreted and torch.cuda.is_current_stream_capturing()
            if not self.interpreted and not self.capturing:
                stream = torch.cuda.current_stream()
                if self._stream is not None and stream != self._stream:
                    stream.wait_stream(self._stream)
                    for arena in self.arenas:
                        arena.block.record_stream(stream)
                self._stream = stream
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise MemoryError(f"{self.name} has no room for a temporary array; {ADVICE}") from error

    def give_way(self) -> None:
        """Between a loop's turns. The lock is not fair: the loop would have it again before a waiting thread woke."""
        if self._waiting:
            time.sleep(WAKING_SECONDS)

    def wait(self) -> None:
        if not self.interpreted:
            torch.cuda.current_stream(self.place).synchronize()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, purpose: str) -> torch.Tensor:
        try:
            with torch.inference_mode(False):  # so that it can be written to outside that mode
                return torch.empty(tuple(shape), dtype=dtype, device=self.place)
        except torch.OutOfMemoryError:
            size = torch.Size(shape).numel() * dtype.itemsize
            raise MemoryError(f"{self.name} has no room for {purpose}, which takes {size:,} bytes; {ADVICE}") from None

    def capture(self, launches: Sequence[Launch]) -> Launch:
        """The same launches as a CUDA graph. They must have run before, so that nothing is left to compile."""
        if self.interpreted:
            return functools.partial(start, launches)
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would wait for the whole device and empty PyTorch's cache. No capture can be on the default
        # stream, and "relaxed" lets other threads and the garbage collector go on allocating and freeing.
        with _one_capture, torch.cuda.stream(torch.cuda.Stream(priority=-1)):  # type: ignore[no-untyped-call]
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                start(launches)
            finally:
                graph.capture_end()
        return graph.replay


class Arena:
    """One block of a GPU's memory, given out from the front."""

    def __init__(self, device: Device, capacity: int) -> None:
        self.device, self.capacity, self.used = device, capacity, 0
        with device.turn():
            self.block = device.empty([capacity], torch.uint8, "a network's arena")
            device.arenas.add(self)
        if device.interpreted:
            self.block.fill_(255)  # NaN, so that a read of what was never written shows

    def allocate(self, size: int) -> torch.Tensor:
        first, end = self.used, self.used + align(size, TARGET.alignment)
        if end > self.capacity:
            raise MemoryError(f"{size:,} bytes do not fit in an arena with {self.capacity - first:,} left")
        self.used = end
        return self.block[first : first + size]


def remember(known: dict[Hashable, Any], key: Hashable, value: object) -> None:
    known[key] = value
    if len(known) > KEPT_REPLAYS:
        del known[next(iter(known))]


class Replays:
    """A CUDA graph holds addresses, so launches become one when they come a second time with the same key."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._graphs: dict[Hashable, Launch | None] = {}

    def find(self, key: Hashable) -> Launch | None:
        return None if self.device.capturing else self._graphs.get(key)

    def run(self, key: Hashable, launches: Iterable[Launch]) -> None:
        """A replay leaves `launches` unread."""
        if self.device.capturing:
            return start(launches)
        graph = (self._graphs.pop(key) or self.device.capture(list(launches))) if key in self._graphs else None
        start([graph] if graph else launches)
        remember(self._graphs, key, graph)
