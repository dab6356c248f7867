"""Ways to move the rounds of a plan. They know nothing of tensors' types or of codecs."""
