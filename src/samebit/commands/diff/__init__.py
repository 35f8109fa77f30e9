"""`samebit diff`: compares two runs of the same requests, or one run with another model."""
