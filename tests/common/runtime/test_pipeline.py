import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from saljax_common.errors import PictureError
from saljax_common.runtime.pipeline import PipelineStep, run_pipeline


def decode_item(state):
    if state["item"] in (1, 4, 5):
        raise PictureError(f"cannot decode {state['item']}")
    return {"value": state["item"], "unused": None}


def double_values(states):
    return [{"doubled": 2 * state["value"]} for state in states]


def encode_item(state):
    return {"result": state["doubled"]}


def test_failed_items_keep_their_position_and_skip_later_steps():
    batches = []

    def record_batch(states):
        batches.append([state["item"] for state in states])
        return double_values(states)

    steps = [
        PipelineStep(decode_item),
        PipelineStep(record_batch, batch_size=2),
        PipelineStep(encode_item),
    ]
    results = [(item, str(result)) for item, result in run_pipeline(range(7), steps, 3)]
    assert results == [
        (i, f"cannot decode {i}" if i in (1, 4, 5) else f"{2 * i}") for i in range(7)
    ]
    assert sorted(batches) == [[0], [2, 3], [6]]


def test_entries_that_no_later_step_reads_are_dropped():
    def list_keys(state):
        return {"result": sorted(state)}

    steps = [
        PipelineStep(decode_item),
        PipelineStep(double_values, ["value"], 2),
        PipelineStep(list_keys, ["doubled"]),
    ]
    assert list(run_pipeline([0], steps)) == [(0, ["doubled", "item"])]


def test_executor_runs_only_the_host_steps():
    def get_thread_name():
        return threading.current_thread().name

    steps = [
        PipelineStep(lambda _: {"host": get_thread_name()}),
        PipelineStep(lambda _: [{"device": get_thread_name()}], batch_size=1),
        PipelineStep(
            lambda state: {"result": state | {"serial": get_thread_name()}}, is_thread_safe=False
        ),
    ]
    with ThreadPoolExecutor(1, "custom") as executor:
        ((_, names),) = run_pipeline([0], steps, executor=executor)
    assert names["host"] == "custom_0" and names["serial"] == get_thread_name()
    assert names["device"] not in (names["host"], names["serial"])


def test_other_exceptions_propagate_and_stop_the_threads():
    thread_count = threading.active_count()
    steps = [
        PipelineStep(decode_item),
        PipelineStep(lambda _: 1 / 0, batch_size=2),
        PipelineStep(encode_item),
    ]
    with pytest.raises(ZeroDivisionError):
        list(run_pipeline(itertools.count(), steps))
    assert threading.active_count() <= thread_count


@pytest.mark.parametrize("device_step_count", [1, 2])
def test_prefetch_is_bounded_with_accelerator_batches(device_step_count):
    counter, device_step = itertools.count(), PipelineStep(double_values, batch_size=64)
    steps = [
        PipelineStep(decode_item),
        *[device_step, PipelineStep(dict)] * device_step_count,
        PipelineStep(encode_item),
    ]
    next(run_pipeline(counter, steps, workers=256))
    assert next(counter) <= 256 + 64 * (device_step_count + 1)
