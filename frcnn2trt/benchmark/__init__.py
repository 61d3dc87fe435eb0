"""Timings, side by side and by stage."""
