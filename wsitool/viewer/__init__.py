"""The local server that shows slides in the browser at their full resolution."""
