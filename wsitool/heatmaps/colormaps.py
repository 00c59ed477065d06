"""Validation of `--cmap`."""

from wsitool.errors import check_option
from wsitool.options.groups import DEFAULT_CMAP


def resolve_colormap_name(name: str) -> str:
    """Return the matplotlib colormap name that matches `name`, ignoring case."""
    if name == DEFAULT_CMAP:  # avoids importing matplotlib when all outputs are up to date
        return name
    import matplotlib

    names = {colormap.lower(): colormap for colormap in matplotlib.colormaps}
    message = f"--cmap takes a matplotlib colormap, such as magma, coolwarm or jet, not {name!r}"
    check_option(name.lower() in names, message)
    return names[name.lower()]
