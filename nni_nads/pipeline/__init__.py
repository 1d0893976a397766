"""A run's three stages, each a function from files to files: search, members, assemble."""
