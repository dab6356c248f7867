"""Keeps figures of some steps from all parts of a run, in bounded memory."""

import zlib

_MOST = 512


class History:
    """Which steps it keeps depends on their numbers alone, so the ranks' histories can be merged."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float, float]] = []
        self._gap = 1

    def add(self, step: int, first: float, second: float) -> None:
        if self._keeps(step):
            self.points.append((step, first, second))
        if len(self.points) > _MOST:
            self._gap *= 2
            self.points = [point for point in self.points if self._keeps(point[0])]

    def _keeps(self, step: int) -> bool:
        """A plain stride would fall in with whatever the job does every so many steps."""
        return zlib.crc32(str(step).encode()) % self._gap == 0
