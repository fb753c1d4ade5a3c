# @package _global_
# The same for a draft.model with another tokenizer, with OmniDraft's loss.
defaults:
  - osd
train:
  loss: reverse_kl
