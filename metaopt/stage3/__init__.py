"""Sharded weights that the user's code can't tell from whole ones.

A rank stores a `Share` of each parameter. The model and the optimizer hold a tensor subclass in its
place, which is the leaf that autograd knows. Inside a block's forward, plain gathered tensors stand
in for it. Anywhere else, it gathers itself for each operation. No storage is ever freed under a
tensor that views it: a gathered copy goes when its last reference does.
"""
