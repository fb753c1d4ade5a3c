# Keys and their defaults are in schema.py; a group overrides a few of them.
defaults:
  - schema
  - method: auto
  - placement: auto
  - _self_
