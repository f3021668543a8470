"""The bundle's file format and its signature."""
