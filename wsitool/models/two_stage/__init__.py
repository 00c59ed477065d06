"""The two-stage prostate grader (arXiv:1905.13208); equation numbers are the paper's."""
