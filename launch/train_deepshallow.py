"""Train a Deep-Shallow network, or fine-tune one on your own masks.

Usage: saljax train deepshallow [--config=PRESET|FILE] --dataset=DIR --workdir=DIR [FLAGS]
Presets: vit, vit-long, vit-base, vit-large, vit-distilled, resnet18, resnet50, resnet101, paper

Example: saljax train deepshallow --init=deepshallow-vit --dataset=my_masks --workdir=run
"""

from .command import main
from .train import make_training_command

COMMAND = make_training_command("deepshallow", __doc__)

if __name__ == "__main__":
    main(COMMAND)
