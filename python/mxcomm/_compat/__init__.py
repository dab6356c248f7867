"""Every private or version-bound name of PyTorch and TorchRec that mxcomm uses."""
