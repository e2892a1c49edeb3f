"""A simulated box with invented tenants and a month of generated history."""
