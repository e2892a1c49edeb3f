"""The Python API: a box as an object, for notebooks and scripts."""
