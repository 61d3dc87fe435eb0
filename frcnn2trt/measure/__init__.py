"""Measuring a converted graph: its time, and the work in TensorRT-RTX's plan. None of it needs torch."""
