"""Output for the user: progress on stderr, and reports in HTML and JSON."""
