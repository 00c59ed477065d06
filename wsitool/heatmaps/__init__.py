"""Attention maps rendered as PNG figures, GeoJSON, OME-TIFF and HTML pages."""
