"""Checks a per-rank resharding function on real gloo processes."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import timedelta
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np

from redist.base.dtypes import dtype_name, numpy_dtype
from redist.errors import RedistError, WrongPlanError, missing_package, shown
from redist.layout import Layout
from redist.testing.functions import check_function
from redist.testing.report import Report, checked_ends

MAX_RANKS = 64
_START_SECONDS = 120
_GRACE_SECONDS = 5  # for a rank to say where it is stuck


def check_distributed(
    function: Callable[[Any], Any],
    source: Layout,
    target: Layout,
    *,
    dtype: Any = "float32",
    timeout: float = 30,
) -> Report:
    """Check a function that runs on each rank of torch.distributed, or raise WrongPlanError.

    This process is forked once for each rank, and the ranks join a gloo group. `function` takes the
    rank's shard as a tensor and returns its new one; outside a mesh, the shard is None. It is called
    a few times, with the probes of `check_function`, and each call may take `timeout` seconds.
    """
    dtype = checked_ends(source, target, dtype)
    if not callable(function):
        raise RedistError(
            f"pass a function from a rank's shard to its new shard first, not {shown(function)}"
        )
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
        raise RedistError(f"timeout must be a positive number of seconds, not {shown(timeout)}")
    size = 1 + max(*source.mesh.ranks, *target.mesh.ranks)
    if size > MAX_RANKS:
        raise RedistError(
            f"the layouts need {size} processes, and the limit is {MAX_RANKS}; use a smaller mesh"
        )
    if not find_spec("torch"):
        raise missing_package("check_distributed", "torch")
    import torch.distributed

    if torch.distributed.is_initialized():
        raise RedistError("this process has a process group, which its forks would share; destroy it first")
    with tempfile.TemporaryDirectory() as folder, closing(_Job(function, size, timeout, folder)) as job:

        def on_all_ranks(shards: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
            results = job.call(shards, dtype)
            return {rank: got for rank, got in results.items() if got.size or rank in target.mesh.ranks}

        return check_function(on_all_ranks, source, target, dtype=dtype)


class _Array(NamedTuple):
    """What torch and numpy can both read, whatever the dtype."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


class _Stuck(NamedTuple):
    in_distributed: bool  # such a rank is likely to be waiting for another
    place: str


class _Job:
    def __init__(self, function: Callable[[Any], Any], size: int, timeout: float, folder: str) -> None:
        self.settings, self.size, self.timeout = (function, size, timeout, folder), size, timeout
        self.processes: list[Any] = []
        self.pipes: list[Connection] = []

    def call(self, shards: dict[int, np.ndarray], dtype: str) -> dict[int, np.ndarray]:
        if not self.processes:
            self._start()
        for rank, pipe in enumerate(self.pipes):
            pipe.send(_Array(dtype, shards[rank].shape, shards[rank].tobytes()) if rank in shards else None)
        answers = dict(self._answers(self.timeout + _GRACE_SECONDS))
        silent = _Stuck(False, "in code that never lets Python run")
        stuck = {r: a for r in range(self.size) if isinstance(a := answers.get(r, silent), _Stuck)}
        if stuck:
            raise self._hang(stuck)
        return {
            rank: np.frombuffer(got.data, numpy_dtype(got.dtype)).reshape(got.shape)
            for rank, got in answers.items()
            if got
        }

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")  # so that closures and notebooks' functions work
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, *self.settings), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)
        if len(list(self._answers(_START_SECONDS))) < self.size:
            raise RedistError(f"the ranks did not join their group within {_START_SECONDS} s")

    def _answers(self, seconds: float) -> Iterator[tuple[int, Any]]:
        deadline, waiting = time.monotonic() + seconds, list(self.pipes)
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            failures = []
            for rank, pipe in enumerate(self.pipes):
                if pipe in ready:
                    waiting.remove(pipe)
                    try:
                        answer = pipe.recv()
                    except (EOFError, ConnectionError):  # a death comes first, as its peers fail of it
                        self.processes[rank].join(_GRACE_SECONDS)
                        status = self.processes[rank].exitcode
                        raise WrongPlanError(f"rank {rank} died with status {status}", rank=rank) from None
                    if isinstance(answer, str):
                        failures.append(WrongPlanError(f"rank {rank} {answer}", rank=rank))
                    yield rank, answer
            if failures:
                raise failures[0]

    def _hang(self, stuck: dict[int, _Stuck]) -> WrongPlanError:
        """The likeliest culprits come first: those that wait for nobody, and then the fewest."""
        parties = defaultdict(list)
        for rank, where in stuck.items():
            parties[where].append(rank)
        order = sorted(parties, key=lambda where: (where.in_distributed, len(parties[where])))
        clauses = [f"{_ranks_text(parties[where])} hung {where.place}" for where in order]
        if returned := [rank for rank in range(self.size) if rank not in stuck]:
            clauses.append(f"{_ranks_text(returned)} had returned")
        return WrongPlanError(f"after {self.timeout:g} s, {'; '.join(clauses)}", rank=parties[order[0]][0])

    def close(self) -> None:
        for process, pipe in zip(self.processes, self.pipes):
            process.kill()
            process.join()
            pipe.close()


def _ranks_text(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks}"


def _serve(
    pipe: Connection, rank: int, function: Callable[[Any], Any], size: int, timeout: float, folder: str
) -> None:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
    store = dist.FileStore(os.path.join(folder, "store"), size)
    patience = timedelta(seconds=timeout + _START_SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
    pipe.send(None)
    thread = threading.get_ident()
    while True:
        given = pipe.recv()
        alarm = threading.Timer(timeout, lambda: pipe.send(_where(thread)))
        alarm.start()
        try:
            answer = _as_array(function(given and _as_tensor(given)))
        except BaseException:  # pytest's failures are not Exceptions
            answer = f"raised an error:\n{traceback.format_exc()}"
        alarm.cancel()
        alarm.join()
        pipe.send(answer)


def _as_tensor(array: _Array) -> Any:
    import torch

    flat = torch.tensor(np.frombuffer(array.data, np.uint8))
    dtype = getattr(torch, array.dtype)
    return flat.view(dtype).reshape(array.shape) if array.data else torch.empty(array.shape, dtype=dtype)


def _as_array(result: Any) -> _Array | str | None:
    import torch

    if result is None:
        return None
    if not isinstance(result, torch.Tensor):
        return f"returned {shown(result)}; return its new shard as a tensor, or None"
    local = result.to_local() if hasattr(result, "to_local") else result
    dense = torch.empty(local.numel(), dtype=local.dtype)
    dense.view(local.shape).copy_(local.detach())
    return _Array(dtype_name(local.dtype), tuple(local.shape), dense.view(torch.uint8).numpy().tobytes())


def _where(thread: int) -> _Stuck:
    """The innermost line of the user's own, and the function of torch or redist that it called."""
    import torch

    libraries = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
    frames = traceback.extract_stack(sys._current_frames()[thread])[::-1]
    depth = next((n for n, frame in enumerate(frames) if not frame.filename.startswith(libraries)), 0)
    frame = frames[depth]
    inside = f", in {frames[0].name}" if depth else ""
    source = f" ({frame.line})" if frame.line else ""
    return _Stuck(depth > 0, f"at {frame.filename}:{frame.lineno}{source}{inside}")
