"""Tests the page in Chromium."""

import base64
import io
import shutil
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright

from saljax.server.predictor import Predictor
from tests import images
from tests.saljax.server.harness import TIMEOUT_SECONDS, encode_image, post_image, run_server

BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
DISPATCH_FILE_EVENT = """([type, encoded]) => {
    const data = new DataTransfer();
    const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt());
    data.items.add(new File([bytes], `${type}.png`));
    const options = {bubbles: true, dataTransfer: data, clipboardData: data};
    document.body.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def client():
    with run_server(images.make_redness_model(), warm_up=True) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)


@pytest.fixture
def page(browser, client):
    """The page at a phone's size. It must raise no error, and request no other origin."""
    page = browser.new_page(viewport={"width": 360, "height": 700}, reduced_motion="reduce")
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    page.goto(str(client.base_url))
    yield page
    page.context.close()
    assert not errors
    assert all(url.startswith(str(client.base_url)) for url in urls)


@pytest.fixture
def cutout_requests(monkeypatch):
    """The options of each cutout request that the server receives."""
    predict_outputs, requests = Predictor.predict_outputs, []

    def record_request(predictor, content, values):
        if values["output"] == ["cutout"]:
            requests.append(values)
        return predict_outputs(predictor, content, values)

    monkeypatch.setattr(Predictor, "predict_outputs", record_request)
    return requests


def make_file(name, content=None):
    return {"name": name, "mimeType": "image/png", "buffer": content or encode_image()}


def download_file(page, button):
    with page.expect_download() as event:
        button.press("Enter")
    return event.value.suggested_filename, event.value.path().read_bytes()


def drag_mouse(page, start, end, size=(160, 120)):
    """Drags between two points in pixels of an image of `size`."""
    bounds = page.locator("#layers").bounding_box()
    origin, scale = np.array([bounds["x"], bounds["y"]]), bounds["width"] / size[0]
    page.mouse.move(*(origin + np.multiply(start, scale)).tolist())
    page.mouse.down()
    page.mouse.move(*(origin + np.multiply(end, scale)).tolist(), steps=2)
    page.mouse.up()


def wait_for_editor(page):
    expect(page.locator("#editor-download")).to_be_enabled()


def open_editor(page, file):
    page.set_input_files("#image-input", file)
    expect(page.locator("#summary")).to_have_text("1 of 1 done")
    page.get_by_role("button", name="Edit").press("Enter")
    wait_for_editor(page)


def read_alpha(content):
    return np.asarray(Image.open(io.BytesIO(content)).getchannel("A"))


def has_horizontal_overflow(locator):
    return locator.evaluate("(element) => element.scrollWidth > element.clientWidth")


def test_files_are_picked_dropped_pasted_and_downloaded(page, client):
    markup_name = "<img src=x onerror=alert(1)>.txt"
    files = [make_file(markup_name, b"text"), make_file("é.png"), make_file("É.jpg")]
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose images").press("Enter")
    chooser.value.set_files(files)
    for event_type in ("drop", "paste"):
        page.evaluate(DISPATCH_FILE_EVENT, [event_type, base64.b64encode(encode_image()).decode()])
    expect(page.locator("#summary")).to_have_text("4 of 5 done, 1 failed")
    expect(page.locator(".card h3").first).to_have_text(markup_name)
    expect(page.locator(".card-status").first).to_contain_text("not a JPEG")
    expect(page.locator(".card img").last).to_have_js_property("naturalWidth", 160)
    assert not has_horizontal_overflow(page.locator("html"))

    expected = post_image(client, "output=cutout").content
    button = page.get_by_role("button", name="Download drop.png")
    assert download_file(page, button) == ("drop_cutout.png", expected)
    archive = zipfile.ZipFile(io.BytesIO(download_file(page, page.locator("#download-all"))[1]))
    names = ["é_cutout.png", "É_cutout_2.png", "drop_cutout.png", "paste_cutout.png"]
    assert {name: archive.read(name) for name in archive.namelist()} == dict.fromkeys(
        names, expected
    )
    page.get_by_role("button", name=f"Remove {markup_name}").press("Enter")
    expect(page.locator("#summary")).to_have_text("4 of 4 done")


def test_settings_apply_and_a_full_queue_is_retried(page, client):
    page.route(
        "**/api/predict",
        lambda route: route.fulfill(status=503, headers={"Retry-After": "0.01"}),
        times=1,
    )
    page.set_input_files("#image-input", make_file("disc.png"))
    expect(page.locator("#summary")).to_have_text("1 of 1 done")
    background = encode_image(np.full((8, 8, 3), 99, np.uint8))
    page.get_by_role("radio", name="Image").check()
    page.get_by_label("Background image").set_input_files(make_file("wall.png", background))
    page.get_by_label("Canvas").select_option("1:1")
    page.get_by_label("Format").select_option("jpg")
    expect(page.locator("#summary")).to_have_text("1 of 1 done")
    query = "output=cutout&canvas=1:1&margin=5%25&format=jpg"
    expected = post_image(client, query, background=background).content
    assert download_file(page, page.locator(".download")) == ("disc_cutout.jpg", expected)
    page.locator(".edit").click()
    expect(page.locator("#after-layer")).to_have_js_property("naturalWidth", 160)


def test_brushes_undo_and_zoom(page, cutout_requests):
    open_editor(page, make_file("disc.png"))
    expect(page.locator("#before-layer")).to_have_js_property("naturalWidth", 160)
    assert not has_horizontal_overflow(page.locator("#editor"))
    drag_mouse(page, (80, 60), (40, 60))
    expect(page.locator("#split")).to_have_value("25")
    _, original = download_file(page, page.locator("#editor-download"))

    fitted_width = page.locator("#layers").bounding_box()["width"]
    page.get_by_role("button", name="Zoom in").click()
    assert page.locator("#layers").bounding_box()["width"] == pytest.approx(1.5 * fitted_width)
    for tool, start, end in (("Erase", (50, 54), (60, 54)), ("Keep", (115, 90), (125, 90))):
        page.get_by_role("radio", name=tool).check()
        drag_mouse(page, start, end)
        wait_for_editor(page)
    hints = np.asarray(Image.open(io.BytesIO(cutout_requests[-1]["hints"])))
    assert hints.shape == (120, 160, 4)
    assert hints[[54, 90, 70], [55, 120, 90]].tolist() == [[0, 0, 0, 255], [255] * 4, [0] * 4]
    _, corrected = download_file(page, page.locator("#editor-download"))
    assert read_alpha(original)[[54, 90], [55, 120]].tolist() == [255, 0]
    assert (read_alpha(corrected)[[54, 90], [55, 120]] > 127).tolist() == [False, True]

    for shortcut, expected in (("Control+z", original), ("Control+Shift+z", corrected)):
        for _ in range(2):
            page.keyboard.press(shortcut)
        wait_for_editor(page)
        assert download_file(page, page.locator("#editor-download"))[1] == expected


def test_box_on_a_rotated_image_by_mouse_and_keyboard(page, cutout_requests):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    open_editor(page, make_file("disc.webp", encode_image(image_format="WEBP", exif=exif)))
    expect(page.locator("#before-layer")).to_have_js_property("naturalHeight", 160)
    page.keyboard.press("b")
    for key in ("Space", "Shift+ArrowLeft", "Shift+ArrowUp", "Space"):
        page.keyboard.press(key)
    wait_for_editor(page)
    length = round(50 * 120 / page.locator("#layers").bounding_box()["width"])
    assert cutout_requests[-1]["box"] == f"{60 - length},{80 - length},60,80"
    drag_mouse(page, (100, 90), (-2, 20), size=(120, 160))
    wait_for_editor(page)
    assert cutout_requests[-1]["box"] == "0,20,100,90"
    page.keyboard.press("Escape")
    expect(page.locator("#editor")).to_be_hidden()
    expect(page.locator(".card-status")).to_have_text("Corrected")
