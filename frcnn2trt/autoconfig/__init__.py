"""`init`: recognise a checkpoint, read what it records, search for the rest, and write the config."""
