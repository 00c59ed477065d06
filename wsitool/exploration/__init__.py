"""Unsupervised analysis of a cohort's features: a 2-D map, neighbors, outliers, tile clusters."""
