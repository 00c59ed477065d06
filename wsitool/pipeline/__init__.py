"""Input discovery, recipe resolution, staleness, and the runner that computes artifacts."""
