"""Rendering of masks, cutouts, overlays, thumbnails and boxes from an image and its map."""
