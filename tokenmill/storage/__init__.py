"""Writing output so that no failure, at any moment, loses or half-replaces it."""
