"""A version's life after training: the gate, deployment, rollback, export and erasure."""
