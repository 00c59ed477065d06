"""Model training in four phases: plan the runs, gather their inputs, fit, and report."""
