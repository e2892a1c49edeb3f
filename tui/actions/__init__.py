"""What an operator can do or ask: each function gives a form to confirm, or a page to read."""
