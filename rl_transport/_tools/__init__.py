"""What works on runs from outside: the command, observing and archives."""
