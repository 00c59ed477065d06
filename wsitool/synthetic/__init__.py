"""Generated slides for trying the toolkit and for smoke tests."""
