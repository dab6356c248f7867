"""An unchanged job: its options, which target each call belongs to, and its report."""
