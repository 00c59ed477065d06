"""One browser for all the tests of the slide pages and the viewer."""

import pytest

from tests.documents import launch_browser

browser = pytest.fixture(launch_browser, scope="package", name="browser")
