"""What every dialect that is translated to and from the chat form needs."""
