"""From what earlier releases stored to today's formats. No other module knows of those.

The numbers and names here are those that the releases had. They must never follow a default.
"""
