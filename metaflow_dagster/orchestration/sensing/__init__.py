"""The sensor, and what it remembers between ticks."""
