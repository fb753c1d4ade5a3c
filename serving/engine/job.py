"""Release 0.1's name for `SequenceState`."""

from serving.core.sequence import SequenceState as Job

__all__ = ["Job"]
