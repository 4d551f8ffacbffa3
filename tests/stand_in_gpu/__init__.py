"""A stand-in for NVIDIA's driver and libraries, on which probe and TensorFlow run with no GPU.

It shows placement, launches, copies, waits and results. It cannot show speed.
"""
