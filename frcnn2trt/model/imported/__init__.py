"""What the readers of other frameworks share: checked config keys, torchvision's layers, and loading the weights."""
