"""The read path: classification and bills on an immutable snapshot, with no SQL."""
