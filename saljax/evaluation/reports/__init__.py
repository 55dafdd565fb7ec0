"""Formats evaluation results as tables, plots, example images and an HTML page."""
