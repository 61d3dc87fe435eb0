"""Errors, files, progress and templates: what every layer uses."""
