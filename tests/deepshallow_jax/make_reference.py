"""Regenerates reference.npz, which has PyTorch's outputs for the pretrained backbones.

It requires torch, timm and transformers, which the project does not otherwise use.
"""

from pathlib import Path

import numpy as np

VIT_SIZES = (182, 224)
RESNET_DEPTHS_AND_STRIDES = ((18, 8), (18, 16), (50, 8), (50, 16))


def make_input_image(size):
    y, x, channel = np.mgrid[:size, :size, :3]
    return (np.sin(y / 9 + channel) + np.cos(x * y / 400 - channel))[None].astype(np.float32)


def sample_features(features):
    """Returns 3,001 evenly spaced values of `features` [1, h, w, channels]."""
    return np.asarray(features).ravel()[np.linspace(0, features.size - 1, 3001).astype(int)]


def main():
    import timm
    import torch
    import transformers

    torch.set_grad_enabled(False)
    outputs = {}
    vit = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    for size in VIT_SIZES:
        image = torch.tensor(make_input_image(size)).permute(0, 3, 1, 2)
        states = vit(image, output_hidden_states=True).hidden_states
        block_features = [vit.layernorm(states[block])[:, 1:] for block in (3, 6, 9, 12)]
        outputs[f"dinov2-{size}"] = sample_features(torch.cat(block_features, -1).numpy())
    for depth, stride in RESNET_DEPTHS_AND_STRIDES:
        resnet = timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True, output_stride=stride)
        features = resnet.eval().forward_features(
            torch.tensor(make_input_image(100)).permute(0, 3, 1, 2)
        )
        outputs[f"resnet{depth}-{stride}"] = sample_features(features.permute(0, 2, 3, 1).numpy())
    np.savez_compressed(Path(__file__).with_name("reference.npz"), **outputs)


if __name__ == "__main__":
    main()
