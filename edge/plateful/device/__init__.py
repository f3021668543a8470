"""Start-up, releases and backups of one data directory."""
