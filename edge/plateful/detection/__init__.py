"""Locates the items in an image."""
