"""Checks codecs' names in a process of its own, and prints each one's spelling or error as JSON.

A process that has loaded the library cannot fork ranks. So this file runs alone, without the package.
"""

import ctypes
import json
import sys


def main(path: str, names: list[str]) -> None:
    lib = ctypes.CDLL(path)
    lib.mxcomm_check_name.restype = lib.mxcomm_describe.restype = ctypes.c_char_p
    found = []
    for name in names:
        spelling, group, text = ctypes.c_char_p(), ctypes.c_int64(), name.encode(errors="replace")
        if not (error := lib.mxcomm_check_name(text)):
            lib.mxcomm_describe(text, ctypes.byref(spelling), ctypes.byref(group))
        found.append([(spelling.value or b"").decode(), (error or b"").decode(errors="replace")])
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1], json.load(sys.stdin))
