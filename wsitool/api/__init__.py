"""One Python function per command, each built from the lower-level packages."""
