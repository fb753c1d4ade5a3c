"""Reading requests from logs, and sending them to a server."""
