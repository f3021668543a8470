"""The write path: changes, sample preparation and snapshot building."""
