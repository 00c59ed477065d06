"""Scoring of prediction sets against labels and annotations, with confidence intervals."""
