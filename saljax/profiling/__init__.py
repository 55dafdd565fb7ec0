"""Measures the size, cost and speed of models, and formats them as a paper's table."""
