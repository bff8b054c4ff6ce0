"""Talking to Redis: addresses, connections, retries, scripts and key names."""
