"""The study report: one HTML page with the cohort, the metrics, the checks and the methods."""
