"""The gateway's part of files and batches: what needs the master secret or a request's way."""
