"""Per-image metrics of one method on one dataset: map sources, result cache and statistics."""
