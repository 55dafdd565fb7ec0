"""Prints how many images per second eager PyTorch trains Deep-Shallow on ResNet-101.

    python benchmarks/peer_resnet.py BATCH_SIZE SIZE STEPS

It uses stride 8, frozen batch norm, bfloat16 autocast, channels-last tensors, and inputs that are
already on the device. It needs only torch.
"""

import sys
import time
from typing import Any

import torch
from torch import nn

_STAGES = (64, 3, 1, 1), (128, 4, 2, 1), (256, 23, 1, 2), (512, 3, 1, 4)
"""Each stage's width, block count, stride and dilation."""
_WARMUP_STEPS = 3


def _make_conv_norm(inputs: int, outputs: int, size: int, stride: int = 1, rate: int = 1) -> Any:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2 * rate, rate, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs).requires_grad_(False))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, rate: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _make_conv_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            _make_conv_norm(width, width, 3, stride, rate),
            nn.ReLU(inplace=True),
            _make_conv_norm(width, 4 * width, 1),
        )
        is_identity = inputs == 4 * width
        self.shortcut = (
            nn.Identity() if is_identity else _make_conv_norm(inputs, 4 * width, 1, stride)
        )

    def forward(self, x: Any) -> Any:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def _make_backbone() -> Any:
    layers = [_make_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels, previous_rate = 64, 1
    for width, block_count, stride, rate in _STAGES:
        layers.append(_Bottleneck(channels, width, stride, previous_rate))
        channels, previous_rate = 4 * width, rate
        layers += [_Bottleneck(channels, width, 1, rate) for _ in range(block_count - 1)]
    return nn.Sequential(*layers).eval()


def main() -> None:
    """Trains for STEPS steps after a warm-up, and prints the throughput."""
    batch_size, size, step_count = map(int, sys.argv[1:])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    backbone = _make_backbone()
    heads = [nn.Conv2d(2048, 2, 3, padding=rate, dilation=rate) for rate in (6, 12, 18, 24)]
    shallow = nn.Sequential(
        nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 2, 3, padding=1)
    )
    network = nn.ModuleList([backbone, *heads, shallow])
    network.to(device, memory_format=torch.channels_last)
    images = torch.rand(batch_size, 3, size, size, device=device)
    images = images.to(memory_format=torch.channels_last)
    masks = (images[:, 0] > 0.5).long()
    optimizer = torch.optim.SGD(network.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4)

    @torch.autocast(device, torch.bfloat16)
    def compute_logits() -> Any:
        features = backbone(images)
        deep_logits = nn.functional.interpolate(
            sum(head(features) for head in heads), size, mode="bilinear"
        )
        return deep_logits, shallow(torch.cat([deep_logits.softmax(1), images[:, :1]], 1))

    def run_steps(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            loss: Any = sum(nn.functional.cross_entropy(x.float(), masks) for x in compute_logits())
            loss.backward()
            optimizer.step()
        shallow[0].bias.sum().item()  # Waits for the device.

    run_steps(_WARMUP_STEPS)
    start_time = time.perf_counter()
    run_steps(step_count)
    print(batch_size * step_count / (time.perf_counter() - start_time))


if __name__ == "__main__":
    main()
