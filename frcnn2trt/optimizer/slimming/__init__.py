"""`slim`: narrower layers for the same detector, from unlabelled images."""
