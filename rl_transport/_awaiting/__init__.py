"""The bridge to asyncio: blocking calls that a loop awaits, and coroutines for blocking code."""
