"""Quality control: measurement of one slide, scoring of a cohort, and the HTML page."""
