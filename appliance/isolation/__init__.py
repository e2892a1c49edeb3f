"""Evidence that caches are private and that content leaves no trace."""
