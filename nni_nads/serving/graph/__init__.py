"""A detector as one ONNX graph: traced torch code, within loops that torch cannot trace."""
