"""Joins Studies, or keyed Ensembles, for `concat`.

A ValueError from here is a clause that names a difference, which `concat` puts in a sentence.
"""
