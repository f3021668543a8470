"""The classifier and its fitting, as pure functions of arrays."""
