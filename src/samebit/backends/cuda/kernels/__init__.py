"""The kernels, each beside the function that launches it.

Three rules keep a row's bits its own. Tiles and the order of sums are constants. Whatever depends
on the batch or on the ranks is in `do_not_specialize`, so that one binary serves them all. And the
compiler may not fuse a product with a sum, so that two kernels round one formula alike.
"""
