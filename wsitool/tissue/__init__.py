"""Tissue masks, tile grids, sharpness and stain normalization: pure array functions."""
