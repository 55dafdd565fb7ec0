"""Tests `saljax serve` as a command."""

import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from launch import serve
from launch.dispatch import dispatch_command
from tests.saljax.server.harness import (
    TIMEOUT_SECONDS,
    create_client,
    post_image,
    read_status,
    start_upload,
    wait_until,
)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_sigterm_finishes_requests_in_flight():
    command = [sys.executable, "-m", "launch", "serve", "--port=0", "--model=rbd", "--nowarm_up"]
    root = Path(__file__).parents[3]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        try:
            match = re.fullmatch(
                r"Listening on (http://127.0.0.1:\d+)\n", process.stdout.readline()
            )
            with create_client(match[1]) as client:
                connection, body = start_upload(client)
                assert post_image(client, headers={"Host": "other.example"}).status_code == 400
                with connection:
                    process.send_signal(signal.SIGTERM)
                    wait_until(lambda: not is_listening(client.base_url.port))
                    connection.sendall(body)
                    assert read_status(connection) == 200
            assert process.wait(TIMEOUT_SECONDS) == 0
        finally:
            process.kill()


def test_occupied_port_is_reported(capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert dispatch_command(["serve", f"--port={listener.getsockname()[1]}"]) == 1
    assert "Choose another --host or --port" in capsys.readouterr().err


@pytest.mark.parametrize("module", ["fastapi", "uvicorn", "python_multipart"])
def test_missing_extra_names_the_install_command(module, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert dispatch_command(["serve", "--port=0"]) == 2
    assert "pip install 'saljax[server]'" in capsys.readouterr().err


def test_host_header_is_checked_on_loopback_or_on_request():
    assert serve._choose_allowed_hosts("0.0.0.0", "0.0.0.0", []) == ["*"]
    for address, requested_hosts in (("127.0.0.2", []), ("::1", []), ("0.0.0.0", ["a.example"])):
        hosts = serve._choose_allowed_hosts(address, address, requested_hosts)
        assert "*" not in hosts
        assert {"localhost", *requested_hosts} <= set(hosts)
