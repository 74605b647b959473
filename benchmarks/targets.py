"""Printing a measured figure beside its target."""


def check(
    name: str, value: float, *, at_least: float = 0, at_most: float | None = None, unit: str = "x"
) -> bool:
    """Print one line, and return whether the target is met."""
    met = value >= at_least if at_most is None else value <= at_most
    target = f">= {at_least:g}" if at_most is None else f"<= {at_most:g}"
    print(f"{name:<52}{value:8.2f}{unit}   target {target}{unit}   {'met' if met else 'MISSED'}")
    return met
