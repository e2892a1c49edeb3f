"""Service levels: minute tallies of the request records, objectives, burn and budget."""
