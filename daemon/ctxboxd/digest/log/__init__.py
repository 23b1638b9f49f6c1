"""Digests a log: output in which a few lines matter, and the rest is routine.

`sampling` reads it, `features` describes its lines, `scoring` scores them, and `selection` prints the best.
`digest` runs those steps.
"""
