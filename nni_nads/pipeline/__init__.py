"""A run's stages, each from files to files: prepare, search, members, assemble, measure."""
