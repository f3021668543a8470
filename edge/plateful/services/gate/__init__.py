"""The evidence on a staged release: cross-validation on the samples, and shadow mode."""
