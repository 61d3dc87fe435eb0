"""From a config and a checkpoint to a torchvision model."""
