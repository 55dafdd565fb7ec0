import contextlib
import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from launch import model_flags
from launch.dispatch import dispatch_command
from saljax.prediction.naming import strip_common_ancestor
from saljax.rendering.arrays import cutout
from saljax_common import imaging
from saljax_common.runtime import files
from tests import images
from tests.dataset_files import make_orientation_exif
from tests.images import make_disc_alpha, make_disc_image, make_redness_model, save_image

ROOT = Path(__file__).resolve().parents[2]
FULL_SIZE_OUTPUTS = "--output=map,mask,cutout,overlay"


@pytest.fixture(autouse=True)
def predict(tmp_path, monkeypatch, capsys):
    """Returns a runner of the command in an empty directory. --model sets only the fingerprint."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model_flags, "load_model", lambda name, _: make_redness_model(name))

    def run_command(*arguments, status=0):
        assert dispatch_command(["predict", "--output_dir=out", *arguments]) == status
        return capsys.readouterr()

    return run_command


def write_images(*names):
    for name in names:
        save_image(Path(name))


def list_files(directory="out"):
    return {
        str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file()
    }


def read_files(directory="out"):
    return {name: Path(directory, name).read_bytes() for name in list_files(directory)}


def start_process(*arguments, setup_code=""):
    """Starts the command in a subprocess, which first executes `setup_code`."""
    code = (
        "import os, resource, signal, sys\n"
        "from launch import dispatch, model_flags\n"
        "def load_model(name, _):  # The command must configure Pillow before its import.\n"
        "    from tests.images import make_redness_model\n"
        "    return make_redness_model(name)\n"
        f"model_flags.load_model = load_model\n{setup_code}\ndispatch.main()"
    )
    return subprocess.Popen(
        [sys.executable, "-c", code, "predict", "--output_dir=out", *arguments],
        env={**os.environ, "PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_output_files_match_python_api(predict):
    write_images("in/sub/a.png")
    assert predict("in", FULL_SIZE_OUTPUTS).out == "1 image written to out.\n"
    assert list_files() == {f"sub/a{suffix}.png" for suffix in ("", "_mask", "_cutout", "_overlay")}
    saliency = make_redness_model()("in/sub/a.png")
    uint8_map = np.asarray(Image.open("out/sub/a.png"))
    assert uint8_map.dtype == np.uint8
    assert np.abs(uint8_map - np.rint(255 * saliency)).max() <= 1
    np.testing.assert_array_equal(Image.open("out/sub/a_mask.png"), 255 * (uint8_map >= 128))
    np.testing.assert_array_equal(
        Image.open("out/sub/a_cutout.png"), cutout(make_disc_image(), make_redness_model())
    )


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_outputs_apply_orientation_keep_profile_and_drop_gps(predict, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSAreaInformation] = b"Elm Street"
    metadata = {"exif": exif, "xmp": b"<GPS>Elm Street</GPS>", "comment": "Elm Street"}
    profile = images.make_swapped_profile()
    save_image(
        Path("a.jpg"), make_disc_image(300, 1100)[..., [1, 0, 2]], icc_profile=profile, **metadata
    )
    predict("a.jpg", FULL_SIZE_OUTPUTS, f"--format={suffix}", "--background=red")
    for name, content in read_files().items():
        image = Image.open(f"out/{name}")
        assert image.size == (300, 1100)
        assert not image.getexif()
        assert b"Elm" not in content
        assert image.info.get("icc_profile") == (
            profile if "cut" in name or "over" in name else None
        )
    rgb = imaging.read_rgb(f"out/a_cutout.{suffix}").astype(int)
    assert np.abs(rgb[0, 0] - (255, 0, 0)).max() < 20
    assert np.abs(rgb[385, 165] - images.RED).max() < 6
    assert (
        "1 already done"
        in predict(
            "a.jpg", FULL_SIZE_OUTPUTS, f"--format={suffix}", "--background=#f00", "--resume"
        ).out
    )


def test_format_crop_margin_and_threshold_flags_apply_to_cutouts(predict):
    write_images("a.png")
    predict("a.png", "--output=cutout", "--format=JPEG")
    assert Image.open("out/a_cutout.jpg").getpixel((0, 0)) == (255, 255, 255)
    predict("a.png", "--output=cutout", "--format=webp", "--crop", "--margin=4", "--threshold=.5")
    image = Image.open("out/a_cutout.webp")
    assert image.getchannel("A").getbbox() == (4, 4, image.width - 4, image.height - 4)
    assert len(image.getchannel("A").getcolors()) == 2


def test_dimension_above_format_limit_is_reported(predict):
    save_image(Path("long.png"), make_disc_image(2, 17_000))
    assert (
        "long.png: webp supports at most 16,383"
        in predict("long.png", "--format=webp", status=1).err
    )


def test_corrupt_files_are_reported_and_other_files_are_skipped(predict):
    write_images("in/a.JPG", "in/.hidden/b.jpg", "in/__MACOSX/c.jpg", "in/._a.jpg")
    save_image(Path("in/no extension"), format="PNG")
    save_image(Path("in/raw.NEF"), format="TIFF")
    for name in ("Thumbs.db", ".DS_Store", "notes.txt", "empty.png"):
        Path("in", name).write_text("" if "empty" in name else "BMW")
    Path("in/cut.jpg").write_bytes(Path("in/a.JPG").read_bytes()[:900])
    os.mkfifo("in/pipe.jpg")
    os.symlink("nowhere", "in/link.jpg")
    os.symlink(".", "in/loop")
    output = predict("in", "in/a.JPG", "in/notes.txt", "gone.jpg", status=1)
    assert list_files() == {"a.png", "no extension.png"}
    reported_paths = [line.split(":")[0] for line in output.err.splitlines()]
    assert reported_paths == ["gone.jpg", "in/cut.jpg", "in/empty.png", "in/link.jpg"]
    assert output.out.endswith("2 images written to out, 4 failed.\n")


def test_unexpanded_wildcard_selects_matching_files(predict):
    write_images("[x]/a.jpg", "[x]/b.jpg", "[x]/c.png")
    predict("[x]/*.jpg")
    assert list_files() == {"a.png", "b.png"}


def test_unusual_file_names_are_supported(predict):
    stems = ["-dash", "猫 [red]{0}%s", "two\nlines", "a.b.c", os.fsdecode(b"caf\xe9")]
    write_images(
        *(f"in/{stem}.jpg" for stem in stems), f"in/{'é' * 125}.jpg", f"in/{'é' * 124}e.jpg"
    )
    predict("in", "--output=mask")
    assert len(list_files()) == 7
    assert list_files() > {f"{stem}_mask.png" for stem in stems}


def test_colliding_inputs_get_unique_output_names(predict):
    write_images("x/a.jpg", "x/a.png", "x/b.jpg", "x/b_mask.jpg", "x/c.jpg", "y/c.jpg", "y/d.jpg")
    predict("x", "y", "--output=map,mask")
    stems = ["a.jpg", "a.png", "b.jpg", "b_mask.jpg", "x/c", "y/c", "d"]
    assert list_files() == {stem + suffix for stem in stems for suffix in (".png", "_mask.png")}


def test_output_names_are_unique_on_case_insensitive_file_system(predict, monkeypatch):
    monkeypatch.setattr("saljax.prediction.job._probe_output_directory", lambda _: True)
    write_images("in/A.jpg", "in/a.jpg")
    predict("in")
    assert len({name.lower() for name in list_files()}) == 2


def test_writing_to_input_directory_preserves_inputs_and_is_idempotent(predict):
    write_images("in/a.png", "in/b.jpg", "in/c.jpg", "in/c.png")
    originals = read_files("in")
    predict("in/c.jpg", "--output_dir=in")  # c.png is a user file, though not an input.
    for _ in range(2):
        predict("in", "--output_dir=in")
        assert originals.items() < read_files("in").items()
        assert list_files("in") - set(originals) == {"a.png.png", "b.png", "c.jpg.png", "c.png.png"}


def test_symlinked_input_is_not_overwritten(predict):
    write_images("out/a.png")
    original = read_files()
    os.symlink("out/a.png", "a.png")
    predict("a.png")
    assert original.items() < read_files().items()


def test_output_directory_inside_input_is_not_searched(predict):
    write_images("in/a.jpg")
    for _ in range(2):
        predict("in", "--output_dir=in/out")
    assert list_files("in") == {"a.jpg", "out/a.png"}


def test_earlier_outputs_are_inputs_only_if_selected(predict):
    write_images("in/a.jpg")
    predict("in", "--output_dir=in/maps", "--output=map,mask")
    predict("in", "--output_dir=in", "--format=webp")
    assert predict("in").out == "Ignored 3 images that saljax wrote.\n1 image written to out.\n"
    predict("in/a.jpg", "in/a.webp", "--output_dir=glob")
    assert list_files() == list_files("glob") == {"a.png"}
    predict("in/maps", "--output_dir=chained")
    assert list_files("chained") == {"a.png", "a_mask.png"}
    predict("in/a.webp", "--output_dir=single")
    assert list_files("single") == {"a.png"}


def test_inputs_on_different_windows_drives_get_distinct_paths():
    paths = [PureWindowsPath(root, "x/a.jpg") for root in ("C:/", "D:/", "//nas/photos/")]
    expected = ["C/x/a.jpg", "D/x/a.jpg", "nas_photos/x/a.jpg"]
    assert [path.as_posix() for path in strip_common_ancestor(paths)] == expected


def retouch_output(path):
    """Changes an output as an editor that keeps its metadata would."""
    if path.suffix == ".json":
        path.write_text(path.read_text().replace('"area"', '"label": "disc", "area"') + "\n")
        return
    with Image.open(path) as image:
        text = PngImagePlugin.PngInfo()
        text.add_text("Software", image.info.get("Software", ""))
        image.paste("white", (0, 0, 9, 9))
        image.save(path, pnginfo=text, xmp=image.info.get("xmp", b""))


@pytest.mark.parametrize(
    "flag", ["--format=png", "--format=jpg", "--format=webp", "--output=boxes"]
)
def test_edited_output_is_replaced_only_with_overwrite(predict, flag):
    write_images("a.bmp")
    predict("a.bmp", flag)
    predict("a.bmp", flag, "--model=other")
    original = read_files()
    (path,) = Path("out").iterdir()
    retouch_output(path)
    edited = read_files()
    assert f"{path} (modified since" in predict("a.bmp", flag, status=2).err
    assert "1 already done" in predict("a.bmp", flag, "--model=other", "--resume").out
    assert f"{path} (modified since" in predict("a.bmp", flag, "--resume", status=2).err
    assert read_files() == edited
    predict("a.bmp", flag, "--model=other", "--overwrite")
    assert read_files() == original


def test_output_of_different_input_is_replaced_only_with_overwrite(predict):
    write_images("monday/a.jpg")
    save_image(Path("tuesday/a.jpg"), make_disc_image()[::-1])
    predict("monday")
    original = read_files()
    for arguments in (["tuesday"], ["out/a.png", "--output_dir=", "--output_file=out/a.png"]):
        assert "out/a.png (made from a different input)" in predict(*arguments, status=2).err
    assert read_files() == original
    shutil.move("monday", "renamed")
    predict("renamed")
    predict("tuesday", "--overwrite")
    assert read_files() != original


def test_output_without_content_digest_is_replaced_only_with_overwrite(predict):
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", f"saljax {'1' * 32} object")
    write_images("a.jpg")
    save_image(Path("out/a.png"), pnginfo=text)
    assert "out/a.png (written by an earlier saljax" in predict("a.jpg", status=2).err


def test_blank_images_and_transparent_pixels_have_zero_saliency(predict):
    save_image(Path("in/white.png"), np.full((30, 40, 3), 255, np.uint8))
    save_image(Path("in/dot.png"), np.full((1, 1, 3), 255, np.uint8))
    save_image(
        Path("in/cut.png"), np.dstack([make_disc_image(), np.uint8(255 * make_disc_alpha())])
    )
    for resume in ("--noresume", "--resume"):
        output = predict("in", "--output=map,cutout", resume)
        assert "No object found in 2 images:\n  in/dot.png\n  in/white.png\n" in output.out
    for name in ("white", "white_cutout", "dot", "dot_cutout"):
        assert not np.any(Image.open(f"out/{name}.png"))
    np.testing.assert_array_equal(
        np.asarray(Image.open("out/cut.png")) > 0, np.uint8(255 * make_disc_alpha()) > 0
    )


def test_cutout_that_is_empty_after_matting_is_listed(predict, monkeypatch):
    write_images("a.png")
    monkeypatch.setattr(
        "saljax.matting.matte.extract_foreground", lambda *_: Image.new("RGBA", (160, 120))
    )
    for resume in ("--noresume", "--resume"):
        output = predict("a.png", "--output=cutout", "--background=red", resume)
        assert "No object found in 1 image:\n  a.png\n" in output.out


def test_thumbnails_and_boxes_are_written_and_resumed(predict):
    write_images("a.png")
    flags = ["a.png", "--output=thumbnail,boxes", "--canvas=32x32", "--resume"]
    predict(*flags)
    assert Image.open("out/a_thumbnail.png").size == (32, 32)
    (entry,) = json.loads(Path("out/a_boxes.json").read_text())["objects"]
    assert entry["box"] == pytest.approx([26, 24, 86, 84], abs=2)
    assert "1 already done" in predict(*flags).out
    assert "already done" not in predict(*flags, "--keep=largest").out


def test_changed_background_image_invalidates_resume(predict):
    write_images("a.png", "beach.png")
    flags = ["a.png", "--output=cutout", "--background=beach.png", "--resume"]
    predict(*flags)
    save_image(Path("beach.png"), 0 * make_disc_image())
    predict(*flags)
    assert Image.open("out/a_cutout.png").getpixel((0, 0)) == (0, 0, 0)


def test_output_file_extension_selects_format(predict):
    write_images("a.png", "user.jpg")
    flags = ["a.png", "--output_dir=", "--output=overlay"]
    for _ in range(2):
        predict(*flags, "--output_file=new/b.JPEG")
    assert Image.open("new/b.JPEG").format == "JPEG"
    for invalid_flags in (
        "user.jpg",
        "b.gif",
        "b.json",
        "b.png --format=jpg",
        "b.png --output=map",
    ):
        predict(*flags, *f"--output_file={invalid_flags}".split(), status=2)
    assert list_files(".") == {"a.png", "user.jpg", "new/b.JPEG"}


class ShortWriteStream(io.RawIOBase):
    """An unbuffered stdout that accepts at most 100 bytes in each call."""

    content = b""

    def writable(self):
        return True

    def write(self, chunk):
        self.content += bytes(chunk[:100])
        return len(chunk[:100])


@pytest.mark.parametrize(("source", "target"), [("-", "-"), ("/dev/stdin", "/dev/stdout")])
def test_reads_stdin_and_writes_all_bytes_to_stdout(monkeypatch, predict, source, target):
    write_images("a.png")
    predict("a.png", "--output=overlay")
    stdout = io.TextIOWrapper(ShortWriteStream(), write_through=True)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("a.png").read_bytes())))
    monkeypatch.setattr("sys.stdout", stdout)
    predict(source, "--output_dir=", f"--output_file={target}", "--output=overlay")
    assert stdout.buffer.content == read_files()["a_overlay.png"]


def test_named_pipes_are_read_once_and_never_replaced(predict):
    write_images("a.png")
    predict("a.png", "--output=overlay")
    os.mkfifo("source")
    os.mkfifo("target")
    assert "use --output_file" in predict("source", status=2).err
    source_content, output_contents = Path("a.png").read_bytes(), []

    def exchange_contents():
        Path("source").write_bytes(source_content)
        output_contents.append(Path("target").read_bytes())

    thread = threading.Thread(target=exchange_contents, daemon=True)
    thread.start()
    predict("source", "--output_dir=", "--output_file=target", "--output=overlay")
    thread.join()
    assert output_contents == [read_files()["a_overlay.png"]] and Path("target").is_fifo()


@pytest.mark.parametrize(
    ("flags", "min_pixel_count"),
    [
        (["--output=thumbnail", "--canvas=4000x3000"], 12_000_000),
        (["--output=cutout", "--canvas=1:1", "--margin=1500"], 9_000_000),
    ],
)
def test_canvas_is_reserved_in_memory_budget(predict, monkeypatch, flags, min_pixel_count):
    def reject_large_reservation(pixel_count):
        if pixel_count >= min_pixel_count:
            raise MemoryError
        return contextlib.nullcontext()

    monkeypatch.setattr("saljax_common.imaging.memory.reserve_pixels", reject_large_reservation)
    write_images("a.png")
    assert "a.png: not enough memory" in predict("a.png", *flags, status=1).err


def test_repeated_output_flags_accumulate(predict):
    write_images("a.png")
    predict("a.png", "--output=map", "--output=mask, overlay")
    assert list_files() == {"a.png", "a_mask.png", "a_overlay.png"}


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_outputs_preserve_dpi(predict, suffix):
    save_image(Path("a.jpg"), dpi=(300, 150), exif=make_orientation_exif(6))
    predict("a.jpg", FULL_SIZE_OUTPUTS, f"--format={suffix}")
    for image in (Image.open(f"out/{name}") for name in list_files()):
        dpi = image.info.get("dpi") or (image.getexif()[282], image.getexif()[283])
        assert list(map(float, dpi)) == pytest.approx([150, 300], abs=0.1)


def test_multi_frame_files_are_listed(predict):
    two_frames = {"save_all": True, "append_images": [Image.fromarray(make_disc_image()[::-1])]}
    for name in ("a.gif", "b.tif", "c.png"):
        save_image(Path("in", name), **two_frames)
    save_image(
        Path("in/preview.jpg"),
        format="MPO",
        save_all=True,
        append_images=[Image.new("RGB", (8, 8))],
    )
    write_images("in/one.gif")
    expected_summary = "only the first frame of 3 images:\n  in/a.gif\n  in/b.tif\n  in/c.png\n"
    assert expected_summary in predict("in").out


def test_resume_rewrites_only_stale_outputs(predict):
    write_images(*(f"in/{name}.bmp" for name in "abcd"))

    def list_rewritten_files(*flags):
        inodes = {name: os.stat(f"out/{name}").st_ino for name in list_files()}
        predict("in", "--resume", "--output=map,mask", *flags)
        return {name for name in list_files() if os.stat(f"out/{name}").st_ino != inodes.get(name)}

    assert len(list_rewritten_files()) == 8
    os.utime("in/a.bmp", (0, 0))
    assert not list_rewritten_files("--workers=1", "--batch_size=3")
    save_image(Path("in/a.bmp"), make_disc_image()[::-1])
    os.utime("in/a.bmp", (0, 0))
    os.remove("out/b.png")
    os.truncate("out/c.png", os.path.getsize("out/c.png") - 40)
    assert "different input" in predict("in", "--resume", status=2).err
    assert list_rewritten_files("--overwrite") == {"a.png", "a_mask.png", "b.png", "c.png"}
    os.truncate("out/c.png", os.path.getsize("out/c.png") - 40)
    assert list_rewritten_files() == {"c.png"}
    assert list_rewritten_files("--threshold=0.3") == {f"{name}_mask.png" for name in "abcd"}
    assert len(list_rewritten_files("--threshold=0.3", "--model=other")) == 8


def test_shards_together_equal_unsharded_run(predict):
    write_images("in/a.jpg", "in/a.png", "in/b.jpg", "in/c/d.jpg")
    predict("in", "--output_dir=reference")
    counts = [int(predict("in", f"--shard={index}/5").out.split()[0]) for index in range(5)]
    assert counts == [1, 1, 1, 1, 0]
    assert read_files() == read_files("reference")


def test_worker_processes_write_the_same_files_as_threads(predict, monkeypatch):
    write_images("in/a.jpg", "in/b/c.png")
    save_image(Path("in/blank.png"), 0 * make_disc_image())
    save_image(
        Path("in/cut.png"), np.dstack([make_disc_image(), np.uint8(255 * make_disc_alpha())])
    )
    Path("in/empty.jpg").touch()
    model, flag = images.make_device_redness_model(), "--output=map,mask,overlay,boxes"
    monkeypatch.setattr(model_flags, "load_model", lambda *_: model)
    expected_output = predict("in", flag, status=1)
    os.rename("out", "reference")
    monkeypatch.setattr(type(model), "choose_process_count", lambda *_: 1)
    for name in ("read_downscaled", "quantize_map"):  # Only the workers can decode and encode.
        monkeypatch.delattr(imaging, name)
    assert predict("in", flag, status=1) == expected_output
    assert read_files() == read_files("reference")


def test_each_host_predicts_its_own_shard(predict, monkeypatch):
    write_images("in/a.jpg", "in/b.jpg", "in/c.jpg")
    barriers = []
    monkeypatch.setattr("saljax_common.runtime.hosts.join_job", lambda: (1, 2))
    monkeypatch.setattr("saljax_common.runtime.hosts._gather_failed_hosts", barriers.append)
    predict("in")
    assert list_files() == {"b.png"}
    assert barriers


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "specify an image"),
        (["gone.jpg"], "gone.jpg: no such file"),
        (["empty"], "found no JPEG"),
        (["a.jpg", "--output_dir="], "--output_dir=DIR"),
        (["a.jpg", "--output_dir=a.jpg"], "is a file"),
        (["a.jpg", "--output_dir=", "--output_file=out/"], "use --output_dir=out/"),
        (["a.jpg", "--output_dir=", "--output_file=empty"], "use --output_dir=empty"),
        ([os.devnull, "--output_dir=", "--output_file=b.png"], "is a device"),
        (["*.png"], "*.png: no such file"),
        (["a.jpg", "--output=matte"], "map,mask,cutout,overlay"),
        (["a.jpg", "--format=gif"], "png, jpg, webp"),
        (["a.jpg", "--crop"], "--output=cutout"),
        (["a.jpg", "--threshold=0.3"], "--output=mask"),
        (["a.jpg", "--output=mask", "--threshold=nan"], "between 0 and 1"),
        (["a.jpg", "--shard=2/2"], "from 0 to N-1"),
        (["a.jpg", "--workers=0"], "--workers"),
    ],
)
def test_usage_error_is_reported_in_one_line(predict, arguments, expected_message):
    write_images("a.jpg")
    os.mkdir("empty")
    (line,) = predict(*arguments, status=2).err.splitlines()
    assert expected_message in line
    assert not os.path.exists("out")


def test_unwritable_directory_is_reported(predict):
    write_images("in/a.jpg", "in/b/c.jpg", "out/b.png")
    (line,) = predict("in", "--output_dir=in/a.jpg/out", status=1).err.splitlines()
    assert "cannot write in/a.jpg/out" in line
    shutil.move("out/b.png", "out/b")
    assert "in/b/c.jpg: cannot write out/b/c.png" in predict("in", status=1).err
    assert list_files() == {"a.png", "b"}


def test_full_disk_aborts_job_and_resume_completes_it(predict, monkeypatch):
    write_images(*(f"in/{index}.jpg" for index in range(5)))
    write_bytes = Path.write_bytes

    def write_until_disk_is_full(path, content):
        if len(list_files()) < 2:
            return write_bytes(path, content)
        write_bytes(path, content[:50])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_disk_is_full)
        (line,) = predict("in", "--workers=1", status=1).err.splitlines()
    assert "out/2.png: No space left on device" in line
    assert list_files() == {"0.png", "1.png"}
    assert "3 images written to out, 2 already done" in predict("in", "--resume").out


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -signal.SIGKILL), ("SIGINT", 130)])
def test_signal_during_write_leaves_complete_files_and_resume_finishes(predict, name, status):
    write_images(*(f"in/{index:02}.jpg" for index in range(12)))
    signal_before_rename = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
def signal_and_replace(partial, path, rename=os.replace):
    if path.name == "02.png":
        os.kill(os.getpid(), signal.{name})
    rename(partial, path)
os.replace = signal_and_replace"""
    process = start_process("in", "--workers=1", setup_code=signal_before_rename)
    stderr = process.communicate()[1]
    assert process.returncode == status
    assert "Traceback" not in stderr
    assert any(name.endswith(".partial") for name in list_files()) == (name == "SIGKILL")
    finished_count = sum(name.endswith(".png") for name in list_files())
    assert f"{finished_count} already done" in predict("in", "--resume").out
    predict("in", "--output_dir=reference")
    assert read_files() == read_files("reference")


def test_temporary_file_of_running_process_is_preserved(predict):
    write_images("a.jpg")
    os.mkdir("out")
    active, stale = files.make_temporary_path(Path("out")), Path("out/.saljax-elsewhere.partial")
    active.touch()
    stale.touch()
    os.utime(stale, (0, 0))
    predict("a.jpg")
    assert list_files() == {"a.png", active.name}


def test_concurrent_runs_succeed_and_maps_import_no_slow_libraries(predict):
    write_images(*(f"in/{index}.jpg" for index in range(20)))
    print_modules_code = "import atexit; atexit.register(lambda: print(*sys.modules))"
    for process in [
        start_process("in", "--output=map,mask", setup_code=print_modules_code) for _ in range(2)
    ]:
        output, stderr = process.communicate()
        assert (process.returncode, stderr) == (0, "")
        assert not {"jax", "numba", "scipy", "skimage"} & set(output.split())
    predict("in", "--output=map,mask", "--output_dir=reference")
    assert read_files() == read_files("reference")


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on a process's data")
def test_large_images_are_processed_or_rejected_under_memory_limit():
    os.mkdir("in")
    Image.fromarray(make_disc_alpha() > 0.5).resize((10_000, 10_000)).save("in/0.png")
    for index in (1, 2):
        shutil.copy("in/0.png", f"in/{index}.png")
    Image.new("1", (13_000, 13_000)).save("in/too_large.png")
    memory_limit_code = "resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))"
    process = start_process("in", "--workers=8", setup_code=memory_limit_code)
    (line,) = process.communicate()[1].splitlines()
    assert line.startswith("in/too_large.png: 13000 x 13000 is too large")
    assert list_files() == {"0.png", "1.png", "2.png"}
    assert Image.open("out/2.png").size == (10_000, 10_000)
