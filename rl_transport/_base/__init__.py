"""What every layer uses: errors, arguments, text, forks, and the context of a call."""
