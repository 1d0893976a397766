"""From what the user named to batches of pixels, rows or pretrained features."""
