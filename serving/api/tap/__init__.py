"""The tap: passes requests through to another server, and learns on the side."""
