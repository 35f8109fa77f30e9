"""The ops that models call, and the devices that run them."""
