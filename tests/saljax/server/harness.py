"""A server on a free loopback port, a device stage that blocks on demand, and test images."""

import contextlib
import io
import socket
import threading
import time

import httpx
import numpy as np
import uvicorn
from PIL import Image

import saljax
from tests import images

TIMEOUT_SECONDS = 120


class GatedStage:
    """A batched stage whose map is the red channel. It blocks while `gate` is not set."""

    batch_size = 4

    def __init__(self):
        self.gate, self.calls = threading.Event(), []
        self.gate.set()

    def __call__(self, states, batch_size):
        self.calls.append((len(states), batch_size))
        assert self.gate.wait(TIMEOUT_SECONDS)
        if any(len(state["rgb"]) == 13 for state in states):
            raise RuntimeError("injected failure for an image with 13 rows")
        return [{"saliency": state["rgb"][..., 0] / np.float32(255)} for state in states]


def encode_image(pixels=None, image_format="PNG", **options):
    buffer = io.BytesIO()
    image = Image.fromarray(images.make_disc_image() if pixels is None else pixels)
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def wait_for_queue_length(client, length):
    wait_until(lambda: client.get("/healthz").json()["queued_requests"] == length)


def create_client(url):
    return httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False, verify=False)


def post_image(client, query="", content=None, file_name="disc.png", headers=None, **files):
    files = {"image": (file_name, encode_image() if content is None else content), **files}
    return client.post(f"/api/predict?{query}", files=files, headers=headers)


def start_upload(client, extra_headers=""):
    """Connects and sends a request's headers. Returns the socket and the body, which is unsent."""
    request = client.build_request("POST", "/api/predict", files={"image": encode_image()})
    body, content_type = request.read(), request.headers["content-type"]
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), TIMEOUT_SECONDS)
    headers = extra_headers or f"Content-Length: {len(body)}"
    connection.sendall(
        "POST /api/predict HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Type: {content_type}\r\n{headers}\r\n\r\n".encode()
    )
    return connection, body


def read_status(connection):
    with connection.makefile("rb") as file:
        return int(file.readline().split()[1])


@contextlib.contextmanager
def run_server(model, **options):
    """Serves `model` on a thread, and yields a client."""
    app = saljax.create_app(model, **{"warm_up": False, **options})
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with create_client(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(TIMEOUT_SECONDS)
