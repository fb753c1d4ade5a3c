"""Names of release 0.1."""

from serving.core.sequence import SequenceState as Job

__all__ = ["Job"]
