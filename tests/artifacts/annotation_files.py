"""Annotation files in each program's format, and shapes on a slide of 1280 × 960 pixels."""

import json

import shapely

from tests.slide_files import make_tissue_image

TISSUE = make_tissue_image(1280, 960, (128, 128, 1080, 768))  # the slide's pixels, at 0.5 mpp
# Annotated squares in level-0 pixels. `HOLE` lies inside `LEFT`.
LEFT, RIGHT = shapely.box(320, 320, 640, 640), shapely.box(800, 320, 1120, 640)
HOLE = LEFT.buffer(-64)
SCAN_CENTER = 9_000_000, -1_500_000  # in nm from the center of the glass slide
# The TIFF tags XOffsetFromSlideCentre and YOffsetFromSlideCentre.
NDPI_TAGS = [(65422, "i", 1, SCAN_CENTER[0], False), (65423, "i", 1, SCAN_CENTER[1], False)]


def list_corners(area):
    return list(area.exterior.coords)[:-1]


def format_geojson(*annotations):
    features = [
        {
            "geometry": shapely.geometry.mapping(area),
            "properties": {"classification": classification},
        }
        for classification, area in annotations
    ]
    return json.dumps({"features": features})


def format_asap(*annotations, order=(0, 1, 2, 3)):
    shapes = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{name}"><Coordinates>'
        + "".join(
            '<Coordinate Order="{}" X="{}" Y="{}"/>'.format(8 + i, *list_corners(area)[i])
            for i in order
        )
        + "</Coordinates></Annotation>"
        for name, area in annotations
    )
    return f"<ASAP_Annotations><Annotations>{shapes}</Annotations></ASAP_Annotations>"


def format_region(points, kind=0, negative=0, text=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
    attributes = f'Type="{kind}" NegativeROA="{negative}" Text="{text}"'
    return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"


def format_imagescope(*layers):
    content = "".join(
        f'<Annotation Id="{n}" Name="{name}"><Regions>{"".join(regions)}</Regions></Annotation>'
        for n, (name, regions) in enumerate(layers, 1)
    )
    return f'<Annotations MicronsPerPixel="0.5">{content}</Annotations>'


def format_nanometers(x, y):
    x_nm, y_nm = SCAN_CENTER[0] + (x - 640) * 500, SCAN_CENTER[1] + (y - 480) * 500
    return f"<x>{x_nm:.0f}</x><y>{y_nm:.0f}</y>"


def make_freehand(area, closed=1):
    points = "".join(f"<point>{format_nanometers(*point)}</point>" for point in list_corners(area))
    return "freehand", f"<closed>{closed}</closed><pointlist>{points}</pointlist>"


def format_ndpa(*shapes):
    views = "".join(
        f"<ndpviewstate><title>{title}</title><x>1</x><y>2</y>"
        f'<annotation type="{kind}">{content}</annotation></ndpviewstate>'
        for title, (kind, content) in shapes
    )
    return f"<annotations>{views}</annotations>"
