# @package _global_
# OmniDraft: OSD for a draft.model with another tokenizer, with its own loss.
defaults:
  - osd
train:
  loss: reverse_kl
