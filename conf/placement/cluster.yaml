# @package _global_
# Several nodes with no shared disk. The trainer has a device of its own.
placement:
  nodes: any
  replicas: 2
  trainer: own
store:
  tokens_per_second: 2000
