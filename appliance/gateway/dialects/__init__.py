"""Each public form of a request and its answer, translated to and from the engine's at the edge."""
