"""From fitted densities to calibrated verdicts. Imports neither NNI nor Lightning."""
