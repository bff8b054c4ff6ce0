"""`python -m rl_transport` is the rl-transport command."""

from rl_transport._tools.cli import main

if __name__ == "__main__":
    main()
