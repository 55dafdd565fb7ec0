"""Conversion of JAX networks to ONNX graphs."""
