"""`rl-transport demo`: a trainer and worker processes solve CartPole."""
