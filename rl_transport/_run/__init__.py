"""Runs, members, handles, stored settings and waiting."""
