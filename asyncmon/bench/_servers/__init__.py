"""Servers as models."""
