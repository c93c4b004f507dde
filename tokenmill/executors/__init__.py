"""Map a function over work units."""
