"""torchvision's inference path, rewritten so that no shape depends on the data."""
