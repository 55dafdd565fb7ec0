"""Synthetic images, color profiles and a stub model, for the input, output and cutout tests."""

import functools
import itertools
import struct

import numpy as np
from PIL import Image, ImageCms

from saljax_common import imaging
from saljax_common.inference.model import HostStage, Model

RED, GREEN = (220, 40, 30), (30, 160, 60)


def make_disc_alpha(height=120, width=160, radius=0.25, center=(0.45, 0.35)):
    """Returns the alpha of an antialiased disc, off-center so that rotations and flips differ."""
    y, x = np.ogrid[:height, :width]
    distance = np.hypot(y - center[0] * height, x - center[1] * width)
    return np.clip(radius * min(height, width) - distance + 0.5, 0, 1).astype(np.float32)


def composite_colors(alpha, foreground=RED, background=GREEN):
    return np.rint(alpha[..., None] * foreground + (1 - alpha[..., None]) * background).astype(
        np.uint8
    )


def make_disc_image(height=120, width=160):
    """Returns a red disc on a green background."""
    return composite_colors(make_disc_alpha(height, width))


def save_image(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_disc_image() if pixels is None else pixels).save(path, **options)
    return path


def make_redness_model(fingerprint="redness"):
    """Returns a low-resolution model whose saliency is the red channel, so white is salient."""

    def predict_redness(state):
        red = imaging.resize_image(state["rgb"], (48, 48))[..., 0].astype(np.float32)
        return {"saliency": np.clip((red - 60) / 130, 0, 1)}

    return Model("redness", (HostStage(predict_redness),), fingerprint)


def make_device_redness_model():
    """Returns a model with a device stage, whose host stage a worker process can run."""
    from deepshallow_jax.inputs import prepare_inputs
    from saljax_common.inference.devices import DeviceStage

    def predict_redness(scale, batch):
        return {"saliency": batch["image"][..., 0] * scale}

    input_stage = HostStage(functools.partial(prepare_inputs, 48, None))
    return Model(
        "redness", (input_stage, DeviceStage(predict_redness, np.float32(1 / 255), ["image"]))
    )


def make_srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def make_swapped_profile():
    """Returns an RGB profile with the red and green channels swapped."""
    profile = make_srgb_profile().replace(b"rXYZ", b"_XYZ").replace(b"gXYZ", b"rXYZ")
    return profile.replace(b"_XYZ", b"gXYZ")


def make_linear_gray_profile():
    return _encode_profile(
        b"mntr", b"GRAY", b"XYZ ", b"kTRC", b"curv" + struct.pack(">IIH2x", 0, 1, 256)
    )


def make_black_ink_profile():
    """Returns a CMYK profile in which only the K channel has an effect."""
    identity_curve = bytes(range(256))
    table = b"".join(
        bytes([255 * (1 - inks[3]), 128, 128]) for inks in itertools.product((0, 1), repeat=4)
    )
    matrix = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    lut_tag = (
        b"mft1"
        + bytes([0, 0, 0, 0, 4, 3, 2, 0])
        + matrix
        + 4 * identity_curve
        + table
        + 3 * identity_curve
    )
    return _encode_profile(b"prtr", b"CMYK", b"Lab ", b"A2B0", lut_tag)


def _encode_profile(device_class, color_space, connection_space, tag, content):
    header = (
        struct.pack(">I4xI", 144 + len(content), 0x02100000)
        + device_class
        + color_space
        + connection_space
    )
    header = (header + bytes(12) + b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I4sII", 1, tag, 144, len(content)) + content
