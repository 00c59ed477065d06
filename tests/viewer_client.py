"""An HTTP client for the viewers that the tests start."""

import http.client
import io
import json
import re
from contextlib import closing
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

import wsitool


def send_request(url, path="", headers=None, body=None):
    """Return the response and its body. An absolute `path` is sent without the token of `url`.

    The request is a POST if it has a `body`.
    """
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.hostname, parts.port)) as connection:
        target = path if path.startswith("/") else parts.path + path
        connection.request("GET" if body is None else "POST", target, body, headers or {})
        response = connection.getresponse()
        return response, response.read()


def fetch_status(url, path, host=None):
    return send_request(url, path, host and {"Host": host})[0].status


def fetch_body(url, path):
    return send_request(url, path)[1]


def fetch_pixels(url, path):
    return np.asarray(Image.open(io.BytesIO(fetch_body(url, path))).convert("RGB"), np.int16)


def fetch_embedded_json(url, path, element_id):
    html = fetch_body(url, path).decode()
    return json.loads(re.search(rf'id="{element_id}">(.*)</script>', html)[1])


def start_viewer(*inputs, **options):
    return wsitool.view(inputs, no_browser=True, **options)
