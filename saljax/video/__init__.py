"""Predicts the frames of a video, and writes a video of their outputs."""
