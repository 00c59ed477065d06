"""Tile encoders: the registry, checkpoint loading, and the OpenVINO and torch backends."""
