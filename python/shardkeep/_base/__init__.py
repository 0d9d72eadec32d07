"""Errors, notes and other helpers that know nothing of states or ranks."""
