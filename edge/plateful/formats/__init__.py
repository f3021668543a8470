"""File formats: archives, packs, annotations and spreadsheets."""
