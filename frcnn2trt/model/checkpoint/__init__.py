"""Opening a checkpoint, finding the detector in it, and loading its weights."""
