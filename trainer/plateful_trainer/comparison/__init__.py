"""Comparison of networks, fusions, learners and classical methods on one dataset."""
