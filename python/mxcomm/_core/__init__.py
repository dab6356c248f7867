"""The object for each process group, and the one path that every call takes."""
