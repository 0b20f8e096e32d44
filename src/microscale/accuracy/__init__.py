"""Measures quantization error, and reduces it by calibration and mixed precision."""
