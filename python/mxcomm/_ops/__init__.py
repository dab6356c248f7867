"""The collectives' arguments, and their rules for autograd and torch.compile."""
