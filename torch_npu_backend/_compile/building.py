"""Builds the regions of a graph side by side."""

import functools
import os
from collections.abc import Sequence

from torch import fx

from torch_npu_backend._base.notices import progress
from torch_npu_backend._base.threads import side_by_side
from torch_npu_backend._compile.culprits import blame
from torch_npu_backend._compile.programs import Programs, Unbuildable
from torch_npu_backend._compile.region import RegionRunner
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import Placement


def build_runners(
    regions: Sequence[Region], placement: Placement, programs: Programs, guarded_inputs: bool
) -> tuple[dict[Region, RegionRunner], dict[fx.Node, str]]:
    """A runner for each region, built now if its sizes are fixed, and the ops that prevent that."""
    runners = {r: RegionRunner(r, placement, programs, guarded_inputs) for r in regions}

    def build(region: Region) -> dict[fx.Node, str]:
        try:
            runners[region].prepare(())
        except Unbuildable as error:
            return blame(error, region, placement, programs)
        return {}

    static = [region for region in regions if runners[region].is_static]
    if len(static) <= 1:
        return runners, build(static[0]) if static else {}
    jobs = [functools.partial(build, region) for region in static]
    with progress("building regions", len(jobs)) as bar:
        blamed = side_by_side(jobs, (os.cpu_count() or 1) + 1, bar.update)
    return runners, {node: why for more in blamed for node, why in more.items()}
