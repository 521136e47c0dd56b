"""From a package's ONNX models to context binaries, which the cache keeps for the next start."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch_npu_backend._base.artifact import CONSTANTS, Artifact
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.errors import DeviceError, PackageError
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._devices.contract import UNFINISHED, Rejected
from torch_npu_backend._devices.hexagon import child, processes, vendor
from torch_npu_backend._devices.hexagon.provider import TUNED, Provider
from torch_npu_backend._devices.hexagon.scratch import scratch_folder

log = logging.getLogger(__name__)

SHARED = "shared"  # a key in the manifest of a program whose binary holds others too


@dataclass
class Finisher:
    provider: Provider
    identity: str
    cache: Cache
    shares: bool  # whether to try for one binary, so that the NPU holds each weight once

    def remember(self, source: Artifact, binary: Artifact) -> None:
        """An export has built and tried the program, so a load on this machine needn't."""
        verdict = {"passed_on": binary.manifest.get("passed_on")}
        self.cache.put(self._key([source]), Artifact(verdict, binary.files))

    def finish(self, unfinished: Mapping[int, Artifact], wanted: int) -> dict[int, Artifact]:
        if self.shares and len(unfinished) > 1:
            try:
                return dict(zip(unfinished, self._together([*unfinished.values()]), strict=True))
            except Rejected as rejected:
                self.shares = False
                message = f"each program of a package will hold its own weights: {rejected}"
                warn_once("hexagon sharing", message)
        try:
            return {wanted: self._alone(unfinished[wanted])}
        except Rejected as rejected:
            raise DeviceError(f"a program of the package can't be built here: {rejected}") from None

    def _alone(self, source: Artifact) -> Artifact:
        if not (binary := self.cache.get(key := self._key([source]))):
            provider = self._provider_for(source)
            with _written({vendor.MODEL: source}, provider) as (model,):
                binary = Artifact({}, child.compiled(model, provider))
            self.cache.put(key, binary)
        return Artifact(source.manifest | binary.manifest, binary.files)

    def _together(self, sources: Sequence[Artifact]) -> list[Artifact]:
        if not (binary := self.cache.get(key := self._key(sources))):
            named = {f"{key[:16]}_{place}.onnx": source for place, source in enumerate(sources)}
            provider = self._provider_for(sources[0])
            try:
                with _written(named, provider) as models:
                    binary = Artifact({}, child.compiled_together(models, provider))
            except Rejected as rejected:
                if not rejected.lasting:
                    raise
                binary = Artifact({"rejected": str(rejected)}, {})
            self.cache.put(key, binary)
        if reason := binary.manifest.get("rejected"):
            raise Rejected(reason)
        shared = {"key": key, "count": len(sources)}
        return [
            Artifact(source.manifest | {SHARED: shared | {"place": place}}, binary.files)
            for place, source in enumerate(sources)
        ]

    def _provider_for(self, source: Artifact) -> Provider:
        tuning = TUNED if source.manifest[UNFINISHED]["tuned"] else {}
        return replace(self.provider, settings=self.provider.settings | tuning)

    def _key(self, sources: Sequence[Artifact]) -> str:
        """A model names its constants by their hashes, so its own hash covers them."""
        settings = sorted(self._provider_for(sources[0]).settings.items())
        models = (hashlib.sha256(source.files[vendor.MODEL]).hexdigest() for source in sources)
        return cache_key(self.identity, "finished", repr(settings), *models)


@contextlib.contextmanager
def _written(sources: Mapping[str, Artifact], provider: Provider) -> Iterator[list[Path]]:
    """The models under these names, in a temporary folder with their constants."""
    log.info("building %d of a package's programs", len(sources))
    processes.start_early(provider)
    files = {name: data for source in sources.values() for name, data in source.files.items()}
    with scratch_folder() as folder:
        (folder / CONSTANTS).mkdir()
        for name in files.keys() - {vendor.MODEL}:
            # It is mapped from a file that may be overwritten, and the cache outlasts that.
            data = bytes(files[name])
            if name != CONSTANTS + hashlib.sha256(data).hexdigest():
                raise PackageError("the package's weights were overwritten. Load it again")
            (folder / name).write_bytes(data)
        for name, source in sources.items():
            (folder / name).write_bytes(source.files[vendor.MODEL])
        yield [folder / name for name in sources]
