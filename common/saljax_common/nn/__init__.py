"""Flax helpers that the networks share: module application, matmuls and convolutions."""
