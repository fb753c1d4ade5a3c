"""The proposers of the default method, and the draft model of OSD and OmniDraft."""
