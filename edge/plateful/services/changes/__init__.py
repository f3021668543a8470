"""The typed change requests. Each has `apply`, `describe` and `revert` handlers."""
