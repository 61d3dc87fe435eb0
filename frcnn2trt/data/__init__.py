"""Users' pictures and labels, and drawing on them."""
