"""Runs `saljax predict` on small clips of a moving red disc, with a model that detects red."""

import importlib.util
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

import saljax
from launch import model_flags
from launch.dispatch import dispatch_command
from saljax.prediction.outputs import OutputOptions
from saljax.video import decoding, job
from tests.images import make_redness_model

MILLISECONDS = [0, 40, 80, 200, 240, 500]
SHAPE = (48, 64)


@pytest.fixture(autouse=True)
def predict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model_flags, "load_model", lambda name, _: make_redness_model(name))

    def run_command(*arguments, status=0):
        assert dispatch_command(["predict", *arguments]) == status
        return "".join(capsys.readouterr())

    return run_command


def make_disc_mask(index, shape=SHAPE):
    y, x = np.indices(shape)
    return np.hypot(y - 16, x - 16 - index) < 11


def make_frame(index, shape=SHAPE):
    return np.where(make_disc_mask(index, shape)[..., None], [230, 20, 20], 60).astype(np.uint8)


def write_clip(path, audio_codec=None, shape=SHAPE, rotation=(0, False), options=None):
    with av.open(path, "w", container_options=options) as container:
        stream = container.add_stream("libx264", 25, {"crf": "5"}, time_base=Fraction(1, 1000))
        stream.cctx.height, stream.cctx.width = shape
        stream.cctx.pix_fmt = "yuv444p" if shape[0] % 2 else "yuv420p"
        stream.set_display_rotation(*rotation)
        audio = audio_codec and container.add_stream(audio_codec, 44_100, layout="mono")
        for index, pts in enumerate(MILLISECONDS):
            frame = av.VideoFrame.from_ndarray(make_frame(index, shape))
            frame.pts, frame.time_base = pts, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            write_tone(container, audio)


def write_tone(container, stream):
    samples = 0.5 * np.sin(np.arange(22_050, dtype=np.float32) / 10)
    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.sample_rate, frame.pts = 44_100, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def read_clip(path):
    with decoding.open_clip(Path(path)) as clip:
        frames = list(clip.frames)
        times = [round(1000 * frame.pts * clip.time_base) for frame in frames]
        return np.array([clip.read_pixels(frame) for frame in frames], int), times


def read_audio(path):
    with av.open(path) as container:
        frames = list(container.decode(audio=0))
        return np.hstack([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


def compute_iou(first, second):
    return np.count_nonzero(first & second) / np.count_nonzero(first | second)


def list_files():
    return {str(path) for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("extension", ["mp4", "webm", "mov"])
@pytest.mark.parametrize("source, audio_codec", [("a.mp4", "aac"), ("a.mkv", "flac")])
def test_maps_keep_timestamps_and_audio(predict, extension, source, audio_codec):
    write_clip(source, audio_codec)
    assert "1 video written" in predict(source, f"--output_file=maps.{extension}")
    maps, times = read_clip(f"maps.{extension}")
    assert times == MILLISECONDS
    assert maps.min() == 0 and maps.max() >= 200
    for index, saliency in enumerate(maps):
        assert compute_iou(saliency[..., 0] > 127, make_disc_mask(index)) > 0.85
    samples, sample_rate = read_audio(f"maps.{extension}")
    assert len(samples) / sample_rate == pytest.approx(0.5, abs=0.05)
    assert samples.std() == pytest.approx(0.35, abs=0.03)
    if audio_codec == "aac" and extension != "webm":
        np.testing.assert_array_equal(samples, read_audio(source)[0])


def test_transport_stream_starts_at_zero(predict):
    write_clip("a.ts", "aac", options={"output_ts_offset": "100"})
    predict("a.ts", "--output_file=b.mp4")
    times = np.array(read_clip("b.mp4")[1])
    assert times[0] < 100 and (times - times[0]).tolist() == MILLISECONDS
    with av.open("b.mp4") as container:
        assert container.duration < 700_000


@pytest.mark.parametrize("extension", ["webm", "mov", "mp4"])
def test_cutouts_have_alpha_or_a_white_background(extension):
    write_clip("a.mp4", shape=(47, 63))
    saljax.predict_video("a.mp4", f"b.{extension}", make_redness_model("red"), output="cutout")
    frames, _ = read_clip(f"b.{extension}")
    assert frames.shape[:3] == (6, 47, 63)
    np.testing.assert_allclose(frames[5, 16, 21, :3], [230, 20, 20], atol=8)
    if extension == "mp4":
        assert frames[5, 40, 55].min() >= 253
    else:
        assert compute_iou(frames[5, ..., 3] > 127, make_disc_mask(5, (47, 63))) > 0.85


@pytest.mark.parametrize(
    "degrees, is_mirrored", [(90, False), (-90, False), (180, False), (90, True)]
)
def test_rotated_clip_is_written_upright(predict, degrees, is_mirrored):
    write_clip("a.mp4", rotation=(degrees, is_mirrored))
    predict("a.mp4", "--output_file=b.mp4", "--output=mask")
    expected = Image.fromarray(make_disc_mask(0)).rotate(degrees, expand=True)
    expected = ImageOps.mirror(expected) if is_mirrored else expected
    with av.open("b.mp4") as container:
        frame = next(container.decode(video=0))
    assert frame.rotation == 0
    assert compute_iou(frame.to_ndarray(format="gray") > 127, np.asarray(expected)) > 0.85


@pytest.mark.parametrize("extension", ["gif", "webp"])
def test_animation_is_a_clip_if_the_output_is_a_video(predict, extension):
    first, *others = (Image.fromarray(make_frame(index)) for index in range(3))
    first.save(f"a.{extension}", append_images=others, duration=[50, 120, 700])
    predict(f"a.{extension}", "--output_dir=out", "--format=mp4", "--output=overlay")
    assert read_clip("out/a_overlay.mp4")[1] == [0, 50, 170]
    with av.open("out/a_overlay.mp4") as container:
        assert container.duration == 870_000
    assert "Read only the first frame" in predict(f"a.{extension}", "--output_dir=out")


def test_directory_outputs_resume_and_survive_a_bad_video(predict):
    write_clip("a.mp4")
    Path("bad.mov").write_text("text")
    arguments = "bad.mov", "a.mp4", "--output_dir=.", "--output=map,cutout"
    assert "1 video written to ., 1 failed" in predict(*arguments, status=1)
    assert list_files() == {"a.mp4", "bad.mov", "a.mp4.mp4", "a.mp4_cutout.webm"}
    assert "1 already done" in predict(*arguments, "--resume", status=1)


@pytest.mark.parametrize("extension", ["mp4", "webm"])
def test_only_an_unmodified_output_is_replaced(predict, extension):
    write_clip("a.mkv")
    target = Path(f"b.{extension}")
    for _ in range(2):
        predict("a.mkv", f"--output_file={target}")
    target.write_bytes(edited := target.read_bytes() + b"edit")
    assert "--overwrite" in predict("a.mkv", f"--output_file={target}", status=2)
    assert "an input" in predict(str(target), f"--output_file={target}", "--overwrite", status=2)
    assert target.read_bytes() == edited
    predict("a.mkv", f"--output_file={target}", "--overwrite")
    assert target.read_bytes() != edited


@pytest.mark.parametrize(
    "source, options",
    [("a.mp4", None), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", None), ("a.avi", None)],
)
def test_truncated_clip_is_rejected(predict, source, options):
    write_clip(source, options=options)
    Path(source).write_bytes(Path(source).read_bytes()[:-150])
    assert "truncated" in predict(source, "--output_file=b.mp4", status=1)
    assert list_files() == {source}


def test_failure_after_some_frames_leaves_no_output(predict):
    first, *others = (Image.fromarray(make_frame(index)) for index in range(30))
    first.save("a.gif", append_images=others)
    Path("a.gif").write_bytes(Path("a.gif").read_bytes()[:-20])
    assert "truncated" in predict("a.gif", "--output_file=b.mp4", status=1)
    assert list_files() == {"a.gif"}


def test_audio_file_and_playlist_are_rejected(predict):
    with av.open("sound.mp4", "w") as container:
        write_tone(container, container.add_stream("aac", 44_100, layout="mono"))
    assert "no video stream" in predict("sound.mp4", "--output_file=b.mp4", status=1)
    write_clip("a.mp4")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    assert "supported video format" in predict("list.mp4", "--output_file=b.mp4", status=1)
    assert "no such file" in predict("missing.mp4", "--output_file=b.mp4", status=1)
    assert list_files() == {"sound.mp4", "a.mp4", "list.mp4"}


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--output_file=b.png", "must end in one of mp4, webm, mov"),
        ("--output_file=b.mp4 --format=webm", "conflicts with b.mp4"),
        ("--output_dir=out --output=boxes", "map,mask,cutout,overlay"),
        ("--output_dir=out --output=cutout --crop", "--crop applies to images"),
        ("--output_dir=out photo.jpg", "photo.jpg is not a video"),
    ],
)
def test_invalid_option_is_rejected(predict, arguments, message):
    assert message in predict("a.mp4", *arguments.split(), status=2)


def test_missing_extra_is_named(predict, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "saljax[video]" in predict("a.mp4", "--output_file=b.mp4", status=2)


def test_frames_are_streamed():
    stored, indices = av.VideoFrame.from_ndarray(make_frame(0)), iter(range(10_000))
    frames = (decoding.Frame(stored, index, 1) for index in indices)
    clip = decoding.Clip(frames, stored, Fraction(1, 25), Fraction(25), 0)
    outputs = job.render_frames(clip, make_redness_model("red"), OutputOptions(), "map", workers=1)
    assert next(outputs)[0].pts == 0
    outputs.close()
    assert next(indices) < 20
