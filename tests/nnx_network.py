"""A Flax NNX network with batch statistics, dropout and two outputs."""

from flax import nnx


class NnxNetwork(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.norm = nnx.BatchNorm(3, momentum=0.7, rngs=rngs)
        self.layers = nnx.List([nnx.Dropout(0.1, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)])

    def __call__(self, images):
        logits = self.layers[1](self.layers[0](self.norm(images)))
        return logits, logits[:, ::2, ::2, 0]
