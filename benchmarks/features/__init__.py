"""The cost of every feature but classification, at a usual size and at ten times that."""
