"""Tile selection and map smoothing, as pure array functions."""
