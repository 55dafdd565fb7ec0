"""The pipeline that runs images through decoding, a model's stages and encoding."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

from saljax_common.errors import PictureError
from saljax_common.runtime.machine import count_usable_cores
from saljax_common.runtime.parallel import MAX_PREFETCH, map_with_prefetch
from saljax_common.runtime.workers import ProcessExecutor, pickle_for_worker

MAX_BATCHED_IMAGES = 256
"""The limit on images in flight in device batches."""
PROCESS_CHUNK_SIZE = 32
"""The images in one task of a worker process. Each task has a fixed cost in the main process."""


class PipelineStep(NamedTuple):
    """One step of a pipeline, which adds entries to each image's state.

    A state is a dict that starts as `{"item": item}`. The last step must add "result".

    Attributes:
        function: Maps a state to its new entries, and may raise `PictureError`. With
            `batch_size`, it maps a list of states to a list of new entries.
        inputs: The keys that `function` reads, or None for all. An entry that no later step reads
            is dropped, so that it is not copied between processes.
        batch_size: If set, this is a device step, which always runs in this process.
        is_thread_safe: If false, `function` runs on the thread that iterates over the pipeline.
        stays_in_process: Whether a host step runs on threads even if there is an executor.
    """

    function: Callable[[Any], Any]
    inputs: Collection[str] | None = None
    batch_size: int | None = None
    is_thread_safe: bool = True
    stays_in_process: bool = False


def run_pipeline(
    items: Iterable[Any],
    steps: Sequence[PipelineStep],
    workers: int | None = None,
    executor: Executor | None = None,
    chunk_size: int = 1,
) -> Generator[tuple[Any, Any], None, None]:
    """Runs `steps` concurrently over `items`, with a bounded number of images in flight.

    Consecutive steps that run on the same executor are fused into one task.

    Args:
        items: One item for each image. They are read lazily.
        steps: The steps, in order.
        workers: The number of threads for host steps, and for device steps. Defaults to the
            usable cores.
        executor: Runs the host steps instead of those threads. The caller shuts it down.
        chunk_size: The number of images in each task of a host step that runs on threads.

    Yields:
        Each item in order, with its result or the `PictureError` that a host step raised. An item
        that went through a worker process is a copy, with any changes that the steps made to it.
    """
    workers = min(workers or count_usable_cores(), MAX_PREFETCH)
    with contextlib.ExitStack() as stack:
        host_threads = stack.enter_context(ThreadPoolExecutor(workers))
        device_threads = stack.enter_context(ThreadPoolExecutor(workers))

        def select_executor(step: PipelineStep) -> Executor | None:
            if not step.is_thread_safe:
                return None
            if step.batch_size:
                return device_threads
            if step.stays_in_process or (
                isinstance(executor, ProcessExecutor) and not pickle_for_worker(step)
            ):
                return host_threads
            return executor or host_threads

        groups = [(key, [*group]) for key, group in itertools.groupby(steps, select_executor)]
        device_group_count = sum(key is device_threads for key, _ in groups)
        states: Iterable[dict] = ({"item": item} for item in items)
        for group_executor, group in groups:
            steps = steps[len(group) :]
            run_steps = _run_device_steps if group[0].batch_size else _run_host_steps
            task = functools.partial(run_steps, group, _collect_inputs(steps))
            size, prefetch = chunk_size, min(2 * workers, MAX_PREFETCH)
            if batch_size := group[0].batch_size:
                batch_limit = MAX_BATCHED_IMAGES // (batch_size * device_group_count)
                size, prefetch = batch_size, min(workers + 1, max(batch_limit, 2))
            elif isinstance(group_executor, ProcessExecutor):
                size = PROCESS_CHUNK_SIZE
            chunks: Any = itertools.batched(states, size)
            if group_executor:
                chunks = map_with_prefetch(group_executor, task, chunks, prefetch)
                stack.callback(chunks.close)
            else:
                chunks = map(task, chunks)
            states = itertools.chain.from_iterable(chunks)
        for state in states:
            yield state["item"], state["result"]


def _collect_inputs(steps: Sequence[PipelineStep]) -> set[str] | None:
    """Returns the keys that must be kept for `steps`, or None for all."""
    if any(step.inputs is None for step in steps):
        return None
    return {"item", "result"}.union(*(step.inputs or () for step in steps))


def _run_host_steps(
    steps: Sequence[PipelineStep], keys: set[str] | None, chunk: Iterable[dict]
) -> list:
    """Runs each state through `steps` until it has a result or an error, and keeps `keys`."""
    outputs = []
    for state in chunk:
        try:
            for step in steps:
                if "result" not in state:
                    state = {**state, **step.function(state)}
        except PictureError as error:
            state = {"item": state["item"], "result": error}
        outputs.append(state if keys is None else {key: state[key] for key in keys & state.keys()})
    return outputs


def _run_device_steps(
    steps: Sequence[PipelineStep], keys: set[str] | None, batch: Sequence[dict]
) -> list:
    """Runs the states that have not failed through `steps` as a batch, and keeps `keys`."""
    pending = [state for state in batch if "result" not in state]
    for step in steps if pending else ():
        for state, entries in zip(pending, step.function(pending), strict=True):
            state.update(entries)
    return _run_host_steps((), keys, batch)
