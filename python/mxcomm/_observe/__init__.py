"""Statistics and saved traffic."""
