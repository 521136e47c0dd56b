"""One self-contained HTML page of a compiled graph. It holds no script, and all text is escaped."""

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape

from tabulate import tabulate
from torch import fx

from torch_npu_backend._base.report import GraphRecord, ProgramRecord
from torch_npu_backend._frontend.nodes import is_item, origin_of, tensors_of
from torch_npu_backend._frontend.placement import Placement

COLOURS = {"aicore": "#1a7f5a", "aicpu": "#2b6cb0", "custom": "#8250df", "cpu": "#d1242f"}
OTHER = "#8c959f"
ROW, MARGIN = 20, 150
PLAN_WIDTH, PLAN_HEIGHT = 900, 280
STYLE = """
body { font: 14px/1.5 system-ui, sans-serif; margin: 2em; color: #1f2328; background: #fff }
table { border-collapse: collapse; margin-bottom: 1em }
td, th { border-bottom: 1px solid #d0d7de; padding: 2px 16px 2px 0; text-align: left }
.graph { max-height: 60vh; overflow: auto; border: 1px solid #d0d7de }
text { font: 12px ui-monospace, monospace; dominant-baseline: middle }
path { fill: none; stroke: #afb8c1 }
g:hover path { stroke: #1f2328; stroke-width: 2 }
.plan { background: #f6f8fa; max-width: 100% }
.plan rect { fill: #2b6cb0; fill-opacity: 0.5; stroke: #2b6cb0; stroke-width: 0.5 }
"""


def render_page(placement: Placement, record: GraphRecord) -> str:
    counts = placement.counts()
    legend = [f'<b style="color:{c}">&#9679; {counts[at]} {at}</b>' for at, c in COLOURS.items()]
    fallbacks = [
        (f.op, n, f.module, f.source, f.reason) for f, n in Counter(record.fallbacks).items()
    ]
    programs = {program.key: program for program in (*record.programs, *record.helper_programs)}
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Compiled graph</title>',
        f"<style>{STYLE}</style><h1>Graph on {escape(record.device)} ({escape(record.mode)})</h1>",
        f'<p>{" &nbsp; ".join(legend)} &nbsp; <span style="color:{OTHER}">&#9679; view</span></p>',
        f'<div class="graph">{_graph(placement)}</div>',
        "<h2>Fallbacks</h2>",
        _table(fallbacks, ("op", "count", "module", "source", "reason"))
        if fallbacks
        else "<p>None.</p>",
    ]
    for number, program in enumerate(programs.values()):
        kernels = [
            (k["name"], k["kind"], k["launches"], ", ".join(k["modules"])) for k in program.kernels
        ]
        parts += [f"<h2>Program {number}</h2>", _plan(program)]
        parts.append(_table(kernels, ("kernel", "kind", "launches", "modules")))
    if not programs and record.regions:
        parts.append("<p>Its programs are built for the sizes of each call, in the subfolders.</p>")
    return "\n".join(parts) + "\n</html>\n"


def _table(rows: Iterable[Sequence[object]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, tablefmt="html", disable_numparse=True)  # this format escapes


def _graph(placement: Placement) -> str:
    """An op per row, in order, with an arc to each op that it reads."""
    shown = [n for n in placement.places if n.op == "call_function" and not is_item(n)]
    rows = {node: ROW * (index + 1) for index, node in enumerate(shown)}

    def row(node: fx.Node) -> str:
        origin, y = origin_of(node), rows[node]
        colour = COLOURS.get(placement.places[node], OTHER)
        sources = (n.all_input_nodes[0] if is_item(n) else n for n in node.all_input_nodes)
        arcs = "".join(
            f'<path d="M{MARGIN} {rows[n]} c-{bend} 0 -{bend} {y - rows[n]} 0 {y - rows[n]}"/>'
            for n in sources
            if n in rows and (bend := min(MARGIN, 10 + (y - rows[n]) // 4))
        )
        shapes = " ".join(str(list(tensor.shape)) for tensor in tensors_of(node)[:1])
        note = " ".join(filter(None, (origin.module, origin.source, placement.reasons.get(node))))
        return (
            f'<g>{arcs}<circle cx="{MARGIN}" cy="{y}" r="5" fill="{colour}"/>'
            f'<text x="{MARGIN + 14}" y="{y}"><tspan fill="{colour}">{escape(origin.op)}</tspan> '
            f'{escape(shapes)} <tspan fill="#57606a">{escape(note)}</tspan></text></g>'
        )

    return f'<svg width="1400" height="{ROW * (len(rows) + 1)}">{"".join(map(row, rows))}</svg>'


def _plan(program: ProgramRecord) -> str:
    if not program.memory or not program.workspace_bytes:
        return f"<p>Workspace: {program.workspace_bytes:,} bytes.</p>"
    across = PLAN_WIDTH / max(end for *_, end in program.memory)
    down = PLAN_HEIGHT / program.workspace_bytes
    boxes = "".join(
        f'<rect x="{start * across:.1f}" width="{(end - start) * across:.1f}" '
        f'y="{offset * down:.1f}" height="{max(1, nbytes * down):.1f}">'
        f"<title>{nbytes:,} bytes at {offset:,}, tasks {start} to {end - 1}</title></rect>"
        for offset, nbytes, start, end in program.memory
    )
    return (
        f"<p>Memory plan: {program.workspace_bytes:,} bytes, for a peak of "
        f"{program.peak_live_bytes:,} live. Time runs across, and addresses down.</p>"
        f'<svg class="plan" width="{PLAN_WIDTH}" height="{PLAN_HEIGHT}">{boxes}</svg>'
    )
