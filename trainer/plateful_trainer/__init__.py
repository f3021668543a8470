"""The workstation trainer: builds and evaluates bundles from image datasets (docs/trainer.md)."""
