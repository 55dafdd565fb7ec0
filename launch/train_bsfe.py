"""Train BSFE's background autoencoder.

Usage: saljax train bsfe [--config=PRESET|FILE] --dataset=DIR --workdir=DIR [FLAGS]
Presets: compact, paper

Example: saljax train bsfe --config=compact --dataset=DUTS-TR --workdir=run
"""

from .command import main
from .train import make_training_command

COMMAND = make_training_command("bsfe", __doc__)

if __name__ == "__main__":
    main(COMMAND)
