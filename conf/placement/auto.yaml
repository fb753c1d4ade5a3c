# @package placement
# One engine on this machine: on a GPU if there is one.
device: auto
