"""Full-resolution alpha matting from a coarse saliency map, and the matting network's training."""
