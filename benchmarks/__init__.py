"""Benchmarks of speed, memory and accuracy, compared with other libraries."""
