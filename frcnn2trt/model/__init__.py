"""From a config to an eager model and its description."""
