"""The fault test behind scripts/chaos."""
