"""Turns scheduled steps into calls of a few compiled programs, and owns the device state."""
