"""The built-in models and the adapters for users' own, one to a file."""
