"""The parts of a verification that need no torch: the evidence, your predictions, a baseline, and the record."""
