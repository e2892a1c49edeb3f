"""Tenants' files and batches."""
