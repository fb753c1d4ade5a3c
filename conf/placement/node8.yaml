# @package _global_
# One node of eight GPUs. The trainer takes the idle time of one of them.
tensor_parallel: 4
placement:
  device: gpu
  replicas: 2
store:
  tokens_per_second: 2000
