"""`init --expected`: solving for the settings with which a model gives the user's own predictions."""
