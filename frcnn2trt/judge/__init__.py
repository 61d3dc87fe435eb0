"""Two sets of detections in, failures out. It runs no model, and needs no torch."""
