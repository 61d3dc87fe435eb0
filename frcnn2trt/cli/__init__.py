"""Typer commands and rich output. Nothing else in the package prints."""
