"""Prediction on files: input discovery, output naming and encoding, and resuming."""
