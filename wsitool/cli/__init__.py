"""The command line: a file a command, holding options and printing only."""
