"""A regular package, or the `scripts` that verl installs would be imported in its place."""
