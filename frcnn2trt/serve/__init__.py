"""Packaging for inference servers."""
