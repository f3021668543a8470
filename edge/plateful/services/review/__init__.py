"""The review queue: which corrections wait for a technician, and what else is queued."""
