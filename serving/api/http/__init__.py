"""What every route shares, below its protocol: connections, limits on bodies, ids and the log."""
