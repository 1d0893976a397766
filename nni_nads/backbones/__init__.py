"""Frozen pretrained networks: finding their files, loading them, and running them."""
