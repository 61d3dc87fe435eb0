"""Proof that a converted model gives torchvision's detections."""
