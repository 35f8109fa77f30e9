"""Vision encoders, one file for each design, with the way that each cuts an image into tiles."""
