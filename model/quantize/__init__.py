"""`corelm quantize`: calibration, rounding with error feedback, and writing the checkpoint."""
