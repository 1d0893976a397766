"""NNI model spaces, found by name through the `nni_nads.spaces` entry points."""
