# @package draft
# Every source in one tree, with the tuner choosing among them.
sources: [request, history, table, head]
