"""`rl-transport launch`: a server, workers and a trainer from one command."""
