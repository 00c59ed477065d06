"""Slide classifiers: torch modules that depend only on tensors."""
