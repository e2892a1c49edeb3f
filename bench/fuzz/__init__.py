"""Coverage-guided fuzzing of our own parsers."""
