"""Running the library's blocking calls for event loops, on a few threads."""
