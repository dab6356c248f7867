"""Which codec serves what."""
