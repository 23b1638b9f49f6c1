"""Digests a log: output in which a few lines matter, and the rest is routine.

The steps are: `sampling` and `lines` read it, `features` and `model` estimate why it failed, `scoring` adds
what the model can't know, and `selection` prints the best lines. `digest` runs them.
"""
