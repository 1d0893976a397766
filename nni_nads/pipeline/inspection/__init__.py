"""The stages of the search for defects, which photos get by default. See docs/defects.md."""
