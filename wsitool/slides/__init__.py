"""Slide readers: file formats, resolution, color and pixel access."""
