"""Executors that run a task on threads, in worker processes, or on a Dask cluster."""
