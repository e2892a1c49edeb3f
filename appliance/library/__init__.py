"""The Python API: a box as an object, for notebooks and scripts."""

import warnings

# The hub's client, which the registry imports, says this in every Jupyter without ipywidgets.
warnings.filterwarnings("ignore", message="IProgress not found")
