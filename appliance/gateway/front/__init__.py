"""Plain HTTP/1.1, served from the worker's own thread. Granian serves TLS and HTTP/2.

Granian reads and writes in threads of its own, and handing a frame to one costs more than sending.
"""
