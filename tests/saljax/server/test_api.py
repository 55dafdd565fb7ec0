"""Tests the responses of the HTTP API, and its checks of requests."""

import io
import re
import struct
import urllib.parse
import zipfile
import zlib

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import saljax
from launch import model_flags
from launch.dispatch import dispatch_command
from saljax.prediction.options import OUTPUT_OPTIONS
from tests import images
from tests.saljax.server.harness import (
    encode_image,
    post_image,
    read_status,
    run_server,
    start_upload,
)

MODEL = images.make_redness_model()


@pytest.fixture(scope="module")
def client():
    with run_server(MODEL, max_upload_mb=1) as client:
        yield client


@pytest.fixture
def input_directory(tmp_path, monkeypatch):
    """Changes to a directory of inputs, in which `saljax predict` loads `MODEL`."""
    monkeypatch.setattr(model_flags, "load_model", lambda *_: MODEL)
    monkeypatch.chdir(tmp_path)
    hints = np.zeros((120, 160, 4), np.uint8)
    hints[50:54, 50:60, 3] = 255
    (tmp_path / "disc.png").write_bytes(encode_image(dpi=(300, 300)))
    (tmp_path / "hints").write_bytes(encode_image(hints))
    (tmp_path / "background").write_bytes(encode_image(np.full((8, 8, 3), 99, np.uint8)))
    return tmp_path


@pytest.mark.parametrize(
    ("query", "file_fields", "media_type"),
    [
        ("", [], "image/png"),
        ("output=mask&threshold=0.3&keep=largest&format=webp", [], "image/webp"),
        ("output=cutout&crop&margin=5%25", [], "image/png"),
        ("output=cutout&background=%2300b140&canvas=4:3&format=jpg", [], "image/jpeg"),
        ("output=cutout", ["background"], "image/png"),
        ("output=mask&box=20,20,100,100", ["hints"], "image/png"),
        ("output=boxes", [], "application/json"),
        ("output=overlay,thumbnail&output=map", [], "application/zip"),
    ],
)
def test_response_equals_predict_output(client, input_directory, query, file_fields, media_type):
    flags = [f"--{urllib.parse.unquote(pair)}" for pair in query.split("&") if pair]
    flags += [f"--{name}={name}" for name in file_fields]
    assert dispatch_command(["predict", "disc.png", "--output_dir=out", *flags]) == 0
    expected = {path.name: path.read_bytes() for path in input_directory.glob("out/disc*")}
    files = {name: (input_directory / name).read_bytes() for name in file_fields}
    response = post_image(client, query, (input_directory / "disc.png").read_bytes(), **files)
    assert response.headers["content-type"] == media_type
    assert response.headers["x-image-size"] == "160x120"
    assert response.headers["x-object-found"] == "true"
    if media_type == "application/zip":
        archive = zipfile.ZipFile(io.BytesIO(response.content))
        assert {name: archive.read(name) for name in archive.namelist()} == expected
    else:
        assert {response.headers["content-disposition"].split('"')[1]: response.content} == expected


def test_form_fields_equal_query_parameters(client):
    fields = {"output": (None, "mask"), "threshold": (None, "0.3"), "crop": (None, "")}
    response = post_image(client, **fields)
    assert response.status_code == 200
    assert response.content == post_image(client, "output=mask&threshold=0.3").content


def test_blank_image_reports_no_object(client):
    response = post_image(client, content=encode_image(np.zeros((9, 9, 3), np.uint8)))
    assert response.headers["x-object-found"] == "false"


@pytest.mark.parametrize(
    ("query", "status", "message"),
    [
        ("output=matte", 400, "output must be"),
        ("treshold=0.5", 400, "did you mean threshold"),
        ("output=mask&threshold=high", 400, "threshold must be a number"),
        ("output=mask&threshold=nan", 400, "threshold must be between"),
        ("output=cutout&crop=maybe", 400, "crop must be true or false"),
        ("format=png&format=jpg", 400, "one 'format'"),
        ("background=white", 400, "add output=cutout"),
        ("box=0,0,500,500", 422, "outside the 160 x 120 image"),
        ("output=cutout&background=background", 400, "background must be"),
        ("hints=hints", 400, "not a path"),
        ("image=disc.png", 400, "one 'image'"),
        ("model=rbd", 400, "unknown option 'model'"),
        ("output_file=out.png", 400, "unknown option 'output_file'"),
    ],
)
def test_invalid_option_names_the_cause(client, input_directory, query, status, message):
    response = post_image(client, query)
    assert response.status_code == status
    assert message in response.json()["detail"]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_invalid_upload_names_the_cause(client):
    header = b"IHDR" + struct.pack(">IIBBBBB", 13_000, 13_000, 8, 2, 0, 0, 0)
    png = encode_image()
    huge_png = png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:]
    multipart_headers = {"Content-Type": "multipart/form-data; boundary=x"}
    for response, status, message in (
        (post_image(client, content=b"plain text"), 422, "not a JPEG"),
        (post_image(client, content=b""), 422, "empty"),
        (post_image(client, content=png[:200]), 422, "truncated"),
        (post_image(client, content=huge_png), 422, "160 megapixels"),
        (post_image(client, "output=cutout", background=b"text"), 400, "background image"),
        (post_image(client, output=b"mask"), 400, "a file must be one of"),
        (client.post("/api/predict", files={"file": png}), 400, "field `image`"),
        (client.post("/api/predict", files={"image": (None, "a.png")}), 400, "field `image`"),
        (client.post("/api/predict", files=[("image", png)] * 2), 400, "one 'image'"),
        (client.post("/api/predict", content=png), 415, "multipart/form-data"),
        (client.post("/api/predict", content=png, headers=multipart_headers), 400, "multipart"),
        (post_image(client, content=bytes(2**20)), 413, "1 MB"),
    ):
        assert (response.status_code, message in response.json()["detail"]) == (status, True)


def test_large_body_is_refused_before_it_ends(client):
    connection, _ = start_upload(client, f"Content-Length: {2**30}")
    with connection:
        assert read_status(connection) == 413
    connection, body = start_upload(client, "Transfer-Encoding: chunked")
    with connection:
        chunk = body[:200] + bytes(2**20)
        connection.sendall(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        assert read_status(connection) == 413


@pytest.mark.parametrize(
    ("file_name", "parameter"),
    [
        ("../../a.b.jpg", 'filename="a.b.png"'),
        ("..", 'filename="image.png"'),
        ("café; <b>.jpg", "filename*=UTF-8''caf%C3%A9%3B%20%3Cb%3E.png"),
        ("a\u2028\x7fb.jpg", 'filename="ab.png"'),
    ],
)
def test_file_name_stays_text_in_header(client, file_name, parameter):
    response = post_image(client, file_name=file_name)
    assert response.headers["content-disposition"] == f"inline; {parameter}"


def test_foreign_host_header_is_refused(client):
    for host, status in (("localhost:1", 200), ("[::1]:1", 200), ("localhost.example", 400)):
        assert post_image(client, headers={"Host": host}).status_code == status
        assert client.get("/", headers={"Host": host}).status_code == status


def test_cors_requires_a_listed_origin(client):
    headers = {"Origin": "https://shop.example", "Sec-Fetch-Site": "cross-site"}
    response = post_image(client, headers=headers)
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers
    with run_server(MODEL, cors_origins="https://shop.example/") as cors_client:
        response = post_image(cors_client, headers=headers)
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == "https://shop.example"
        other_headers = headers | {"Origin": "https://other.example"}
        assert post_image(cors_client, headers=other_headers).status_code == 403


def test_documentation_lists_every_option_and_is_offline(client):
    operation = client.get("/openapi.json").json()["paths"]["/api/predict"]["post"]
    schema = operation["requestBody"]["content"]["multipart/form-data"]["schema"]
    names = {"image", *(option.name for option in OUTPUT_OPTIONS)}
    assert {*schema["properties"], *(row["name"] for row in operation["parameters"])} == names
    html = client.get("/docs").text
    assert set(re.findall(r'<input [^>]*name="(\w+)"', html)) == names
    for url in re.findall(r'(?:src|href)="([^"]*)"', html + client.get("/").text):
        assert "//" not in url
        assert client.get(url).status_code == 200


def test_app_can_be_mounted_under_a_prefix():
    parent = FastAPI()
    parent.mount("/cutouts", saljax.create_app(MODEL, allowed_hosts="*", warm_up=False))
    client = TestClient(parent, base_url="http://testserver/cutouts/")
    assert client.get("static/main.js").status_code == 200
    assert client.post("api/predict", files={"image": encode_image()}).status_code == 200


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("queue_size", 0),
        ("max_upload_mb", -1),
        ("workers", 0),
        ("cors_origins", "shop.example"),
        ("allowed_hosts", "shop.example:80"),
    ],
)
def test_invalid_app_argument_is_rejected(name, value):
    with pytest.raises(saljax.UsageError, match=name):
        saljax.create_app(MODEL, **{name: value})
