"""Fast paths. The plain modules are the specification, and the tests hold these equal to them."""
