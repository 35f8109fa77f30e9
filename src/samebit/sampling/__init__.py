"""What a request asks of the sampler. The back ends do the arithmetic."""
