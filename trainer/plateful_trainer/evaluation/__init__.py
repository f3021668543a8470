"""Evaluation of one bundle: metrics, learning curves and interpretability."""
