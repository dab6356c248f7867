"""The shared library: its codecs and plans, and the tensors that it can work on."""
