"""The kinds of object. Each folder has all that is particular to one: its handle, its scripts, its
settings and its part of a run's status.
"""
