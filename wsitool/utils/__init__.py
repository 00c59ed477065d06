"""Infrastructure that is independent of slides and models."""
