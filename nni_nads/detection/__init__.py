"""From trained flows to calibrated verdicts. Imports neither NNI nor Lightning."""
