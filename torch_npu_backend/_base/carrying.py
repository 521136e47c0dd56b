"""Our part of `torch.compiler.save_cache_artifacts` and `load_cache_artifacts`."""

from typing import Any

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.artifact import pack
from torch_npu_backend._base.cache import Cache, carried

KIND = "npu"


class Carried(torch_private.CacheArtifact):
    """An entry of the cache. It is read only when it is saved, since it may hold weights."""

    def __init__(self, key: str, source: Cache | bytes) -> None:
        self.__dict__.update(key=key, source=source)  # the base class is frozen

    @property
    def content(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        artifact = self.source.get(self.key)
        return pack(artifact, self.key) if artifact else b""

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Carried) and (self.key, self.source) == (other.key, other.source)

    @staticmethod
    def type() -> str:
        return KIND

    @staticmethod
    def encode(content: Any) -> Any:
        return content

    def populate_cache(self) -> None:
        """Which folder it belongs in is known only once a compilation's options ask for it."""
        carried[self.key] = self.content


torch_private.CacheArtifactFactory.register(Carried)


def offer(cache: Cache, key: str) -> None:
    """Notes that a compilation in this process has used or made this entry."""
    if cache.root:
        torch_private.CacheArtifactManager.record_artifact(KIND, key, cache)
