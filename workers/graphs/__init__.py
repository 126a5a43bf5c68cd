"""Record what a torch function does once, then replay it as NumPy calls on fixed buffers.

Small networks spend nearly all their time in Python, autograd and torch's dispatch. A replay has none of
those and needs no compiler. Replaying imports no torch, so a worker can act without it.
"""
