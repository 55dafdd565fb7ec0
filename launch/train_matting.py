"""Train the matting network, which predicts the alpha of cutouts.

Usage: saljax train matting --dataset=DIR --workdir=DIR [FLAGS]

Example: saljax train matting --dataset=DUTS-TR --workdir=run
"""

from .command import main
from .train import make_training_command

COMMAND = make_training_command("matting", __doc__)

if __name__ == "__main__":
    main(COMMAND)
