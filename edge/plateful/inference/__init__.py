"""Engine selection, the reference check and the graph writers."""
