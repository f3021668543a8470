"""The SQLite database: catalog, samples, history and caches."""
