"""Turns the figures of a workload into shares of their targets, and into lines."""

from typing import Any

from bench.gpu.workloads import WORKLOADS

Figures = dict[str, Any]

HEADER = (
    f"{'workload':<31}{'error':>8}{'ms':>9}{'PyTorch':>9}{'speed':>7}{'rate':>13}{'copy':>6}"
    f"{'host us':>8}  target"
)
_PROFILE_ROWS = 30


def shares(name: str, figures: Figures, copy: Figures) -> Figures:
    """Our speed over PyTorch's and over the faster of the two copies, and whether that will do."""
    found, seconds = {}, figures["seconds"]
    if "torch_seconds" in figures:
        found["of_PyTorch"] = figures["torch_seconds"] / seconds
    if "bytes" in figures and "seconds" in copy:
        ceiling = copy["bytes"] / min(copy["seconds"], copy.get("torch_seconds", copy["seconds"]))
        found["of_copy"] = figures["bytes"] / seconds / ceiling
    if (target := WORKLOADS[name].target) and (share := found.get(f"of_{target.of}")):
        found |= {"target": target._asdict(), "met": figures["right"] and share >= target.share}
    return found


def check_line(name: str, figures: Figures, with_times: bool) -> str:
    if "failure" in figures:
        return f"{name:<31}FAILED  {figures['failure'][:300]}"
    line = f"{name:<31}{'right' if figures['right'] else 'WRONG':<8}"
    line += " ".join(f"{error:.1e}" for error in figures["errors"])
    if with_times:
        line += f"  {figures['compiled_kernels']} compiled in {figures['compile_seconds']:.1f} s"
    for key in ("losses", "torch_losses") if "losses" in figures else ():
        line += f"\n{key:>30} " + " ".join(f"{loss:.4f}" for loss in figures[key])
    return line


def row(name: str, figures: Figures) -> str:
    """A line of the table under `HEADER`."""
    if "failure" in figures:
        return f"{name:<31}  FAILED {figures['failure'][:70]}"

    def cell(key: str, width: int, form: str, scale: float = 1) -> str:
        return format(figures[key] * scale, form).rjust(width) if key in figures else " " * width

    rate, verdict = "", "" if figures["right"] else "WRONG"
    if "bytes" in figures:
        rate = f"{figures['bytes'] / figures['seconds'] / 1e9:.0f} GB/s"
    if "operations" in figures:
        rate = f"{figures['operations'] / figures['seconds'] / 1e12:.1f} TFLOP/s"
    if target := figures.get("target"):
        verdict = verdict or ("met" if figures["met"] else "MISSED")
        verdict = f"{target['share']:.0%} of {target['of']}: {verdict}"
    return (
        f"{name:<31}{cell('error', 8, '.0e')}{cell('seconds', 9, '.3f', 1e3)}"
        f"{cell('torch_seconds', 9, '.3f', 1e3)}{cell('of_PyTorch', 7, '.0%')} {rate:>12}"
        f"{cell('of_copy', 6, '.0%')}{cell('host_seconds', 8, '.0f', 1e6)}  {verdict}"
    ).rstrip()


def profile_lines(kernels: list[tuple[str, int, float]]) -> list[str]:
    whole, lines = sum(seconds for _, _, seconds in kernels), []
    rest = kernels[_PROFILE_ROWS:]
    others = [(f"{len(rest)} others", sum(x[1] for x in rest), sum(x[2] for x in rest))]
    for name, launches, seconds in kernels[:_PROFILE_ROWS] + others * bool(rest):
        lines.append(f"  {seconds * 1e3:9.3f} ms {seconds / whole:4.0%} {launches:4} x {name}")
    return [*lines, f"  {whole * 1e3:9.3f} ms in all"] if len(lines) > 1 else lines
