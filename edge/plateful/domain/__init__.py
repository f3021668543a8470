"""Names, attributes and records that every layer shares, with no I/O."""
