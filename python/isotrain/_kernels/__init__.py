"""`fast_kernels`: isotrain's CPU kernels in the place of some of torch's functions.

Each of the `stand_ins` takes the arguments of torch's, and passes on whatever it cannot speed up,
wrong arguments too. It chooses by shapes and types alone, and its result has torch's layout.
"""
