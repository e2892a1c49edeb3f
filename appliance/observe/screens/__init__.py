"""What the operator's screen shows: one snapshot a screen, cheap enough to ask for every second."""
