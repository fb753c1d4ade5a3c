# @package placement
# One GPU. The trainer takes its idle time.
device: gpu
