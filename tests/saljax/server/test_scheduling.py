"""Tests batching, the bounded queue, and the isolation of requests from each other."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import saljax
from saljax.corrections import maps
from saljax.matting import tiles
from saljax.server import limits, predictor
from saljax.server.batching import StageBatcher
from saljax_common.inference import devices
from saljax_common.inference.model import HostStage, Model
from tests import images
from tests.saljax.server.harness import (
    GatedStage,
    encode_image,
    post_image,
    read_status,
    run_server,
    start_upload,
    wait_for_queue_length,
    wait_until,
)


@pytest.fixture
def stage(monkeypatch):
    """A stage that the server runs on two threads, whatever the number of cores."""
    monkeypatch.setattr(predictor, "count_usable_cores", lambda: 2)
    return GatedStage()


@contextlib.contextmanager
def block_device_threads(client, stage):
    """Occupies both device threads until the block exits, and yields a thread pool."""
    stage.gate.clear()
    with ThreadPoolExecutor(8) as executor:
        try:
            futures = []
            for call_count in (1, 2):
                futures.append(executor.submit(post_image, client))
                wait_until(lambda count=call_count: len(stage.calls) == count)
            yield executor
        finally:
            stage.gate.set()
    assert [future.result().status_code for future in futures] == [200, 200]


def test_concurrent_requests_share_a_batch_and_single_requests_are_not_padded(stage, monkeypatch):
    monkeypatch.setattr(devices, "has_accelerator", lambda: True)
    contents = [encode_image(images.make_disc_image(20 + index, 30)) for index in range(4)]
    model = Model("gated", (HostStage(lambda state: {}), stage, HostStage(lambda state: {})))
    submit_state, futures = StageBatcher.submit_state, []

    def record_future(batcher, state):
        futures.append(future := submit_state(batcher, state))
        return future

    monkeypatch.setattr(StageBatcher, "submit_state", record_future)
    with run_server(model) as client:
        with block_device_threads(client, stage) as executor:
            responses = executor.map(lambda content: post_image(client, "", content), contents)
            wait_until(lambda: len(futures) == 6)
        for content, response in zip(contents, responses, strict=True):
            assert response.raise_for_status().content == post_image(client, "", content).content
    assert stage.calls == [(1, 1)] * 2 + [(4, 4)] + [(1, 1)] * 4


def test_cpu_runs_the_executable_of_a_single_image(stage):
    with run_server(Model("gated", (stage,))) as client:
        with block_device_threads(client, stage) as executor:
            responses = executor.map(post_image, [client] * 5)
            wait_for_queue_length(client, 7)
        assert {response.status_code for response in responses} == {200}
    assert stage.calls == [(1, 1)] * 7


def test_failure_in_a_batch_affects_only_its_own_state(stage):
    batcher = StageBatcher(stage, 4, 1)
    stage.gate.clear()
    batcher.submit_state({"rgb": np.zeros((1, 1, 3))})
    wait_until(lambda: stage.calls)
    futures = [batcher.submit_state({"rgb": np.zeros((rows, 1, 3))}) for rows in (12, 13, 14, 15)]
    stage.gate.set()
    assert isinstance(futures.pop(1).exception(), RuntimeError)
    assert [len(future.result()["saliency"]) for future in futures] == [12, 14, 15]
    assert stage.calls[1] == (4, 4)


def test_internal_error_is_logged_and_frees_its_slot(stage, caplog):
    with run_server(Model("gated", (stage,)), queue_size=1) as client:
        response = post_image(client, content=encode_image(images.make_disc_image(13, 20)))
        assert response.status_code == 500
        assert "injected" in caplog.text and "injected" not in response.text
        assert post_image(client).status_code == 200


def test_full_queue_responds_with_503(stage):
    with run_server(Model("gated", (stage,)), queue_size=2) as client:
        early_connection, body = start_upload(client)
        with early_connection, block_device_threads(client, stage):
            response = post_image(client)
            early_connection.sendall(body)
            assert read_status(early_connection) == 503
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert post_image(client).status_code == 200


def test_disconnect_frees_the_slot_and_skips_the_work(stage):
    with run_server(Model("gated", (stage,))) as client, block_device_threads(client, stage):
        connection, body = start_upload(client)
        with connection:
            connection.sendall(body)
            wait_for_queue_length(client, 3)
        wait_for_queue_length(client, 2)
    assert len(stage.calls) == 2


def test_slow_upload_occupies_no_slot_and_times_out(stage, monkeypatch, caplog):
    with run_server(Model("gated", (stage,)), queue_size=1) as client:
        connection, body = start_upload(client)
        with connection:
            connection.sendall(body[:100])
            assert post_image(client).status_code == 200
            monkeypatch.setattr(limits, "UPLOAD_TIMEOUT_SECONDS", 0.01)
            connection.sendall(body[100:200])
            assert read_status(connection) == 408
        monkeypatch.undo()
        start_upload(client)[0].close()
        assert post_image(client).status_code == 200
    assert not caplog.records


def test_warm_up_runs_every_batch_size_and_network(stage):
    with (
        mock.patch.object(tiles, "estimate_alpha", wraps=tiles.estimate_alpha) as matting,
        mock.patch.object(maps, "correct_map", wraps=maps.correct_map) as correction,
    ):
        saljax.create_app(Model("gated", (stage,)), batch_size=16)
    assert stage.calls == [(16, 16), (4, 4), (1, 1)]
    assert matting.called and correction.called
