"""Flags, messages and exit statuses."""
