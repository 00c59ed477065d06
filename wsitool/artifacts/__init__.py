"""Reading and writing the files that pass between steps."""
