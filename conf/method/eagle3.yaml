# @package draft
# The trained head alone.
sources: [head]
