"""Dataset loading: directory layouts, image validation, deduplication and splitting."""
