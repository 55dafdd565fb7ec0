"""Compares `saljax serve` with `rembg s` and u2netp on a dataset's images, or tracks its memory.

python -m benchmarks.server --data=DATA_DIRECTORY --peers=PEERS_DIRECTORY
python -m benchmarks.server --data=DATA_DIRECTORY --memory_requests=5000

rembg finds its model through U2NET_HOME. Both servers listen on free loopback ports.
"""

import contextlib
import itertools
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.inputs import SALJAX_EXECUTABLE, make_parser

_HOST = "127.0.0.1"
_CLIENT_COUNT = 8
_START_TIMEOUT_SECONDS = 600
_MEMORY_SAMPLE_COUNT = 10


class _Server(NamedTuple):
    client: httpx.Client
    process_id: int
    is_rembg: bool


@contextlib.contextmanager
def _start_server(command: Sequence[object], is_rembg: bool = False) -> Iterator[_Server]:
    """Runs `command` with --host and --port, and yields when it responds."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    argv = [*map(str, command), f"--host={_HOST}", f"--port={port}"]
    env = {**os.environ, "BROWSER": shutil.which("true") or ""}  # rembg always opens a browser.
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(argv, env=env, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://{_HOST}:{port}", timeout=300, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not _is_responding(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{argv} did not start:\n{log.read().decode()[-2000:]}")
                time.sleep(0.2)
            yield _Server(client, process.pid, is_rembg)
        finally:
            process.terminate()


def _is_responding(client: httpx.Client) -> bool:
    with contextlib.suppress(httpx.ConnectError):
        return client.get("/openapi.json").is_success
    return False


def _time_request(server: _Server, content: bytes, output: str) -> float:
    """Requests the PNG `output` of `content`, and returns the latency in seconds."""
    start_time = time.perf_counter()
    if server.is_rembg:
        fields = {"model": "u2netp", "om": str(output == "mask")}
        response = server.client.post("/api/remove", files={"file": content}, data=fields)
    else:
        response = server.client.post(f"/api/predict?output={output}", files={"image": content})
    if not response.raise_for_status().content.startswith(b"\x89PNG"):
        raise RuntimeError(f"{response.url} did not return a PNG.")
    return time.perf_counter() - start_time


def _measure_load(
    server: _Server, contents: Sequence[bytes], output: str, client_count: int
) -> tuple[float, float]:
    """Sends `contents` once, and returns the requests per second and the median latency in ms."""
    start_time = time.perf_counter()
    with ThreadPoolExecutor(client_count) as executor:
        latencies = list(executor.map(lambda data: _time_request(server, data, output), contents))
    return len(contents) / (time.perf_counter() - start_time), 1000 * statistics.median(latencies)


def compare_servers(ours: _Server, peer: _Server, contents: Sequence[bytes]) -> None:
    """Prints both servers' throughput with eight clients, and their latency with one."""
    for server, output in itertools.product((ours, peer), ("mask", "cutout")):
        # rembg loads its model, and allocates memory for concurrent calls, on first use.
        _measure_load(server, contents[:_CLIENT_COUNT], output, _CLIENT_COUNT)
    print("| Output | Metric | saljax | rembg u2netp | Speedup |\n|---|---|--:|--:|--:|")
    for output in ("mask", "cutout"):
        rates = [_measure_load(each, contents, output, _CLIENT_COUNT)[0] for each in (ours, peer)]
        subset = contents[::3]
        latencies = [_measure_load(each, subset, output, 1)[1] for each in (ours, peer)]
        for metric, (value, peer_value), speedup in (
            (f"requests/s, {_CLIENT_COUNT} clients", rates, rates[0] / rates[1]),
            ("median latency in ms, 1 client", latencies, latencies[1] / latencies[0]),
        ):
            print(f"| {output} | {metric} | {value:.1f} | {peer_value:.1f} | {speedup:.1f}× |")


def track_memory(server: _Server, contents: Sequence[bytes], request_count: int) -> None:
    """Prints the resident memory after each tenth of the requests. 2% of them are cutouts."""
    step = request_count // _MEMORY_SAMPLE_COUNT
    sources = itertools.cycle(contents)
    print("| Requests | Resident memory, MB |\n|--:|--:|")
    for sent_count in range(step, request_count + 1, step):
        for output, count in (("cutout", step // 50), ("mask", step - step // 50)):
            if count:
                _measure_load(server, list(itertools.islice(sources, count)), output, _CLIENT_COUNT)
        page_count = int(Path(f"/proc/{server.process_id}/statm").read_text().split()[1])
        print(
            f"| {sent_count} | {page_count * os.sysconf('SC_PAGESIZE') / 2**20:.0f} |", flush=True
        )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--dataset", default="ECSSD", help="a dataset in --data, such as edges/cars"
    )
    parser.add_argument("--requests", type=int, default=36, help="the requests per measurement")
    parser.add_argument("--memory_requests", type=int, help="track memory over this many instead")
    parser.add_argument("--size", type=int, help="the network's input size, if not the default")
    args = parser.parse_args()
    if not (args.memory_requests or args.peers):
        parser.error("specify --peers or --memory_requests.")
    paths = sorted((args.data / args.dataset / "images").iterdir())
    contents = [path.read_bytes() for path in paths[: args.memory_requests or args.requests]]
    size_flags = [f"--size={args.size}"] if args.size else []
    with _start_server([SALJAX_EXECUTABLE, "serve", *size_flags]) as ours:
        if args.memory_requests:
            track_memory(ours, contents, args.memory_requests)
            return
        rembg_command = [args.peers / "rembg/bin/rembg", "s", "--no-ui", "--log_level=warning"]
        with _start_server(rembg_command, is_rembg=True) as peer:
            compare_servers(ours, peer, contents)


if __name__ == "__main__":
    main()
