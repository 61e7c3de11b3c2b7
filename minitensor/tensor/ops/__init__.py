"""The methods of `Tensor`, in a file for each family of ops.

Each file defines one mixin class, and no mixin inherits from another. To add a method, put it in
the file of its family. To add a family, also list its class among the bases of `Tensor`.
"""
