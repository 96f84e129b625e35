"""The results as tables and as a plot."""

import matplotlib.pyplot as plt

MIB = 1 << 20


def size_text(size):
    unit = min((size.bit_length() - 1) // 10, 3)
    return f"{size / (1 << 10 * unit):.4g} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def time_text(seconds):
    if seconds is None:
        return ""
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


def title(job):
    return f"{job['name']}, {size_text(job['size'])}"


def job_table(job):
    row = "  {:24}{:>10}{:>10}{:>9}{:>10}{:>14}{:>12}".format
    cpu_heading = "CPU each" if job["is_round_trip"] else "CPU s/GiB"
    lines = [title(job), row("", "each", "MB/s", "spread", "p99", cpu_heading, "memory MiB")]
    for name, figures in job["contenders"].items():
        seconds, runs = figures["seconds"], figures["runs"]
        if job["is_round_trip"]:
            speed, cpu = "", time_text(figures["cpu_seconds_each"])
        else:
            speed = f"{job['size'] / seconds / 1e6:.1f}"
            cpu = f"{cost:.2f}" if (cost := figures["cpu_seconds_per_gib"]) else ""
        spread, tail = f"{(max(runs) - min(runs)) / seconds:.0%}", time_text(figures["p99_seconds"])
        memory = "" if figures["memory_bytes"] is None else figures["memory_bytes"] // MIB
        lines.append(row(name, time_text(seconds), speed, spread, tail, cpu, memory))
    for name, figures in job["contenders"].items():
        if (figures["moved_bytes"] or job["size"]) < job["size"] / 2:
            lines.append(
                f"  {name} moves 1/{job['size'] / figures['moved_bytes']:.0f} of the bytes"
            )
    for ratio in job["ratios"]:
        line = f"  {ratio['ours']} is {ratio['speed_ratio']:.2f} times as fast as {ratio['beside']}"
        line += " at p99" if ratio["of"] == "p99" else ""
        if ratio["target"]:
            line += f" (target {ratio['target']}: {'met' if ratio['met'] else 'MISSED'})"
        lines.append(line)
    return "\n".join(lines)


def cost_table(name, rows):
    lines = [name]
    for row, figures in rows.items():
        lines.append(f"  {row}: " + ", ".join(f"{k} {v:.4g}" for k, v in figures.items()))
    return "\n".join(lines)


def plot(jobs, path):
    """Each job's contenders as a share of its fastest, with the range of their runs."""
    columns = 3
    rows = -(-len(jobs) // columns)
    figure, grid = plt.subplots(rows, columns, figsize=(15, 2.3 * rows), squeeze=False)
    for axes in grid.flat[len(jobs) :]:
        axes.axis("off")
    for axes, job in zip(grid.flat, jobs, strict=False):
        best = min(each["seconds"] for each in job["contenders"].values())
        for name, each in reversed(job["contenders"].items()):
            speed, runs = best / each["seconds"], each["runs"]
            whiskers = [[speed - best / max(runs)], [best / min(runs) - speed]]
            colour = "tab:blue" if name.startswith("tensord") else "tab:gray"
            axes.barh(name, speed, xerr=whiskers, color=colour)
        axes.set_title(f"{title(job)} (1 = {time_text(best)})", fontsize=10)
    figure.tight_layout()
    figure.savefig(path, dpi=90)
