# @package placement
# One CPU machine. The trainer takes the engine's idle time.
device: cpu
