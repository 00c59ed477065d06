"""Prediction with a trained model, its calibration, and out-of-distribution detection."""
