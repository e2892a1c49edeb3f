"""The evidence on an alert or a request, in the order of the runbooks."""
