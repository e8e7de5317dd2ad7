#!/usr/bin/env python3
"""Draw the large rows of `time_kernels.py --json FILE` as bars: python benches/chart.py FILE > docs/kernels.svg"""

import json
import sys
from pathlib import Path

PEERS = {"torch": "PyTorch", "inductor": "Inductor", "jax": "JAX", "ort": "ONNX Runtime"}
WIDTH, LEFT, TOP, ROW, LONGEST = 760, 170, 56, 22, 440


def main() -> None:
    columns = json.loads(Path(sys.argv[1]).read_text())
    bars = []
    for row, own in columns["lower"].items():
        best, peer = min((columns[key][row]["median_ms"], name) for key, name in PEERS.items() if row in columns[key])
        if "_small" not in row:
            bars.append((best / own["median_ms"], row, peer))
    unit, bottom = LONGEST / max(bars)[0], TOP + ROW * len(bars)
    size = f'width="{WIDTH}" height="{bottom + 30}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">')
    print(f'<rect {size} fill="white"/>')
    print('<text x="16" y="30" font-size="16">Speed of the lowered graph over that of the fastest peer</text>')
    for position, (ratio, row, peer) in enumerate(sorted(bars, reverse=True)):
        y, length = TOP + ROW * position, ratio * unit
        color = "#d9822b" if row.endswith("grad") else "#3572b0"
        print(f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{row}</text>')
        print(f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="16" fill="{color}"/>')
        print(f'<text x="{LEFT + length + 6:.1f}" y="{y + 12}">{ratio:.1f}× {peer}</text>')
    print(f'<path d="M{LEFT + unit:.1f} {TOP - 6}V{bottom + 4}" stroke="#222" stroke-dasharray="3 3"/>')
    print(f'<text x="{LEFT + unit:.1f}" y="{bottom + 20}" text-anchor="middle">level</text>')
    print("</svg>")


if __name__ == "__main__":
    main()
