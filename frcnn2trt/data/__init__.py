"""Users' images and labels, and drawing on them."""
