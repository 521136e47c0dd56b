"""Writes the stages of a compilation to `dump_dir`, numbered in order."""

import contextlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torch_npu_backend._base.errors import OptionError


@dataclass(frozen=True)
class Dump:
    folder: Path | None  # None writes nothing
    _stages: Iterator[int] = field(default_factory=itertools.count)

    def part(self, name: str) -> "Dump":
        """A new subfolder, with the first number that no process has taken."""
        if self.folder is None:
            return self
        with _writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            for number in itertools.count():
                with contextlib.suppress(FileExistsError):
                    (folder := self.folder / f"{name}{number}").mkdir()
                    break
        return Dump(folder)

    def write(self, name: str, content: str | Callable[[], str | memoryview]) -> None:
        """A function is called only if there is a folder to write to."""
        if not self.folder:
            return
        data = content() if callable(content) else content
        with _writing():
            path = self.folder / f"{next(self._stages):02}_{name}"
            path.write_bytes(data.encode() if isinstance(data, str) else data)

    def copy(self, file: Path, beside: Iterable[str] = ()) -> None:
        """`beside` are the files that it refers to, by their paths from its folder."""
        if not self.folder:
            return
        with _writing():
            shutil.copyfile(file, self.folder / f"{next(self._stages):02}_{file.name}")
            for name in set(beside):
                (self.folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file.parent / name, self.folder / name)


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OptionError(f"can't write to dump_dir: {error}") from error
