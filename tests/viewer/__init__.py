"""A package, so that its browser is closed before another module launches one."""
