"""Corrects a map with a box, or with keep and erase strokes."""
