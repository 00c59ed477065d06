"""Multi-scale Efficient Graph-Transformer (arXiv:2305.15773); equation numbers are the paper's."""
