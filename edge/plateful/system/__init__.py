"""Operating-system support: files, memory, logs, metrics and scheduling."""
