"""`tokenbooth doctor`: checks of the server and the box, and the support bundle."""
