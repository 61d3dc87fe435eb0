"""The kinds of output. Each declares its tensors, and how they are decoded, compared, drawn and written."""
