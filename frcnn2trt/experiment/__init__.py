"""Measuring and searching: benchmark, gpu-check and tune."""
