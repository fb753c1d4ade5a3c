"""From a candidate to a served version and back: the gate, deployment and rollback."""
