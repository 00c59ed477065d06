"""`wsitool view`: serve slides, masks, selections and predictions to the browser."""

from wsitool.api.wrapper import wrap_command
from wsitool.artifacts.kinds import Kind
from wsitool.errors import check_option
from wsitool.options import commands
from wsitool.pipeline.inputs import find_slides, index_input_slides, iterate_paths
from wsitool.viewer.catalog import SlideCatalog
from wsitool.viewer.review_table import ReviewTable
from wsitool.viewer.server import Viewer


@wrap_command(commands.View)
def view(options: commands.View) -> Viewer:
    """Start the viewer in a background thread, and return without blocking."""
    port = options.port or 0
    check_option(0 <= port <= 65535, f"--port takes a number from 0 to 65535, got {port}")
    check_option(bool(options.review or not options.labels), "--labels needs --review FILE")
    slides = list(find_slides(list(iterate_paths(options.inputs)), Kind.HEATMAP))
    catalog = SlideCatalog(slides, options)
    if len(catalog.slides) == 1:
        catalog.open_page(0)  # if the only slide is unreadable, raise instead of serving an error
    inputs = index_input_slides({files.id: files for files in slides})
    review_table = ReviewTable(options.review, inputs, options.labels) if options.review else None
    viewer = Viewer(catalog, review_table, port)
    if options.browser:
        viewer.open_browser()
    return viewer
