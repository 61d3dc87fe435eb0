"""`tune` and `slim`: a faster model, within a limit on lost accuracy."""
