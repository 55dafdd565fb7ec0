"""Inference: models as sequences of stages, and their execution on the local devices."""
