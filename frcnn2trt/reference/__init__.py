"""Comparing a converted model with the eager model that it came from, stage by stage."""
