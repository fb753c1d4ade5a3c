# @package draft
# The default: four proposers in one tree, with the tuner choosing among them.
sources: [request, history, table, head]
