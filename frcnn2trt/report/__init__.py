"""A verification's result as text, JSON and HTML."""
