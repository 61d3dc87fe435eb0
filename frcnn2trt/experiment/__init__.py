"""`benchmark` and `gpu-check`."""
